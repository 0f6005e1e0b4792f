# fire-train eval prior=scunet images=FOLDER
# SCUNet as a blind denoiser
weights: scunet
degradation: {name: noise, noise: [0, 0.1]}
# The authors publish no settings for it alone: these follow those of SCUNet with JPEG.
solvers:
  gaussian_blur: {lam: 20, gamma: 1, iterations: 60, shift: true}
  motion_blur: {lam: 20, gamma: 1, iterations: 60, shift: true}
  sr4: {lam: 50, gamma: 1, iterations: 80, shift: true}
