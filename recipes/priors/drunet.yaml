# fire-train eval prior=drunet images=FOLDER
# DRUNet, told the level of the Gaussian noise that it is given
weights: drunet
degradation: {name: noise, noise: 0.05}
# The authors publish no settings for it, and ours are untuned.
solvers:
  gaussian_blur: {lam: 100, gamma: 1, iterations: 20}
  motion_blur: {lam: 30, gamma: 1, iterations: 20}
  sr4: {lam: 400, gamma: 1, iterations: 20}
