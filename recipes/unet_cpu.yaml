# fire-train recipe=unet_cpu data=PHOTOS
# A small U-Net from scratch on blur, reduction and noise: a strong prior from two CPU cores
recipe: unet_cpu
init: scratch
data: div2k
network: {name: unet, input: inverse, width: 64, blocks: [2, 6]}
degradation:
  name: mixture
  of:
    - {name: gaussian_blur, sigma: [0.5, 3], size: 19, noise: [0.002, 0.025]}
    - {name: downsample, factor: 4, resize: deepinv, noise: [0.002, 0.025]}
    - {name: motion_blur, sigma: [0.1, 0.6], noise: [0.002, 0.04]}
    - {name: noise, sigma: [0.005, 0.15]}
  weights: [3, 4, 1, 1]
patch_size: 64
batch_size: 8
steps: 12_000
optimizer: muon
lr: 1.2e-3
schedule: decay
validation: {images: 12}

# How the bundle is used in FiRe: what `fire-train tune` found on BSDS500 images.
solvers:
  gaussian_blur: {lam: 21.6, gamma: 0.25, output: u, degradation: {name: noise, noise: 0.077}}
  motion_blur: {lam: 17.8, gamma: 0.64, output: u, degradation: {name: gaussian_blur, sigma: [0.6, 0.77], noise: 0.007}}
  sr4: {lam: 670, gamma: 0.86, output: u, degradation: {name: downsample, condition: true, noise: 0.0026}}
  inpainting: {lam: 890, gamma: 0.97, output: x, degradation: {name: noise, noise: 0.108}}
