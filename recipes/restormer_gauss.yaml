# fire-train recipe=restormer_gauss
# Restormer on Gaussian and diffraction blur (Appendix C.1)
recipe: restormer_gauss
init: restormer
data: div2k
network: {name: restormer}
degradation:
  name: mixture
  of:
    - {name: gaussian_blur, sigma: [0.001, 4], size: 31}
    - {name: diffraction_blur, size: 31}
  noise: [0.001, 0.1]
trainable: all
patch_size: 256
batch_size: 8
steps: 90_000
optimizer: adam
lr: 1e-4

# How the bundle is used in FiRe. The first three are the settings of the authors' published code.
solvers:
  gaussian_blur:
    {lam: 20, gamma: 1, iterations: 60, shift: true, degradation: {name: gaussian_blur, sigma: [0.01, 3], noise: 0.005}}
  motion_blur:
    {lam: 20, gamma: 1, iterations: 60, shift: true, degradation: {name: gaussian_blur, sigma: [0.01, 1], noise: 0.05}}
  sr4:
    {lam: 20, gamma: 1, iterations: 60, shift: true, degradation: {name: gaussian_blur, sigma: [0.01, 4], noise: 0.02}}
  inpainting:
    {lam: 60, gamma: 0.09, iterations: 20, output: u, degradation: {name: gaussian_blur, sigma: [0.01, 0.4], noise: 0.045}}
