# fire-train recipe=restormer_motion
# Restormer on motion blur (Appendix C.1)
recipe: restormer_motion
init: restormer
data: div2k
network: {name: restormer}
degradation:
  name: motion_blur
  l: 0.6
  sigma: 1.0
  size: 31
  noise: [0.001, 0.1]
trainable: all
patch_size: 256
batch_size: 8
steps: 90_000
optimizer: adam
lr: 1e-4

# How the bundle is used in FiRe. The first three are the settings of the authors' published code.
solvers:
  gaussian_blur: {lam: 50, gamma: 0.5, iterations: 60, shift: true, degradation: {name: motion_blur, noise: 0.005}}
  motion_blur: {lam: 20, gamma: 1, iterations: 60, shift: true, degradation: {name: motion_blur, noise: 0.005}}
  sr4: {lam: 50, gamma: 1, iterations: 60, shift: true, degradation: {name: motion_blur, noise: 0.005}}
  inpainting: {lam: 7.4, gamma: 0.02, iterations: 20, output: u, degradation: {name: motion_blur, noise: 0.007}}
