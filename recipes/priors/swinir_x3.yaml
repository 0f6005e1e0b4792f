# fire-train eval prior=swinir_x3 images=FOLDER
# SwinIR for classical super-resolution, x3
weights: swinir_x3
degradation: {name: downsample, factor: 3, resize: matlab, noise: 0}
# lam is that of the authors' published code for x2. That code also adds noise of 0.03 to 0.06; the paper adds none.
solvers:
  gaussian_blur: {lam: 50, gamma: 1, iterations: 60}
  motion_blur: {lam: 100, gamma: 1, iterations: 60}
  sr4: {lam: 50, gamma: 1, iterations: 60}
