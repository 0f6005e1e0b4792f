# fire-train recipe=unet_general data=[PHOTOS,generated]
# The shipped prior: a small U-Net trained through FiRe on blur, enlargement, noise, mosaics and holes
recipe: unet_general
init: scratch
data: [demo, generated]
network: {name: memory_unet, width: 24, blocks: [1, 1, 2]}
degradation: {name: noise, noise: [0.005, 0.2]}
objective: solver
loss: l2
patch_size: 72
batch_size: 4
steps: 12_500
optimizer: soap
lr: 2.5e-3
schedule: decay
checkpoint_every: 250
augment: {candidates: 3, shrink: 2, colours: 0.5, tones: 0.5}
validation: {images: 6, size: 192}

stages:
  - {share: 0.06, objective: restoration, patch_size: 64}
  - {share: 0.6, calls: 4, patch_size: 48}
  - {share: 0.2, patch_size: 48}

unroll:
  calls: 7
  noise: [0.0025, 0.1]
  gray: 0.1
  restoration: 0.06
  model_errors: 0.12
  lr: 0.01
  problems:
    gaussian_blur:
      weight: 3
      degradation: {name: gaussian_blur, sigma: [0.8, 3], size: 21}
    blur:
      weight: 4
      degradation: {name: mixture, of: [camera_shake, oval_blur], weights: [4, 1]}
    sr4:
      weight: 3.5
      degradation:
        name: mixture
        of:
          - {name: downsample, factor: 4, resize: deepinv}
          - {name: downsample, factor: 4, resize: matlab}
          - {name: oval_blur, factor: 4}
        weights: [3, 2, 1]
    sr3:
      weight: 0.5
      degradation: {name: mixture, of: [{name: downsample, factor: 3}, {name: oval_blur, factor: 3}]}
    sr2:
      weight: 0.6
      degradation: {name: mixture, of: [{name: downsample, factor: 2}, {name: oval_blur, factor: 2}]}
    denoise:
      weight: 1
      noise: [0.005, 0.25]
      degradation: {name: noise}
    demosaic:
      weight: 0.6
      degradation: {name: demosaic}
    inpainting:
      weight: 0.8
      degradation:
        name: mixture
        of: [{name: pixel_mask, p: [0.2, 0.85]}, {name: brush_mask, strokes: [1, 3], length: [0.1, 0.4], width: [0.03, 0.15]}]
        weights: [2, 1]
