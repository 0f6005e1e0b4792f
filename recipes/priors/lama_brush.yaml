# fire-train eval prior=lama_brush images=FOLDER
# big-lama as published, with brush masks
weights: big_lama
degradation: {name: brush_mask, strokes: [2, 8], length: [0.05, 0.25], width: [0.05, 0.18]}
# The authors publish no settings for it: these are those of LaMa on pixel masks.
solvers:
  gaussian_blur: {lam: 50, gamma: 0.6, iterations: 20}
  motion_blur: {lam: 20, gamma: 0.6, iterations: 20}
  sr4: {lam: 50, gamma: 0.8, iterations: 20}
