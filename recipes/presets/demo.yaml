# fire-train recipe=restormer_gauss preset=demo
# A small network from scratch on the shipped photos: minutes on a CPU, and no download
all:
  init: scratch
  data: demo
  trainable: all
  patch_size: 48
  batch_size: 8
  steps: 1200
  optimizer: muon
  lr: 5e-3
  schedule: decay
  checkpoint_every: 200
  validation: {images: 4, size: 128, every: 200}

restormer:
  network: {width: 16, blocks: [1, 1, 1, 2], refinement: 1}

lama:
  network: {width: 24, blocks: 2, downsamplings: 1}
