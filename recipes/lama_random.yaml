# fire-train recipe=lama_random
# LaMa's last 4 convolutions on random pixel masks (Appendix C.2)
recipe: lama_random
init: big_lama
data: div2k
network: {name: lama}
degradation:
  name: pixel_mask
  p: [0.1, 0.9]
  noise: 0
trainable: last4
patch_size: 128
batch_size: 64
steps: 300_000
optimizer: adam
lr: 1e-4

# How the bundle is used in FiRe. The first three are the settings of the authors' published code.
solvers:
  gaussian_blur: {lam: 50, gamma: 0.6, iterations: 20, degradation: {name: pixel_mask, p: 0.4}}
  motion_blur: {lam: 20, gamma: 0.6, iterations: 20, degradation: {name: pixel_mask, p: 0.4}}
  sr4: {lam: 50, gamma: 0.8, iterations: 20, degradation: {name: pixel_mask, p: 0.4}}
  inpainting: {lam: 440, gamma: 0.2, iterations: 20, output: u, degradation: {name: pixel_mask, p: 0.4}}
