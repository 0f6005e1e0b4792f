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
  patch_size: 32
  batch_size: 16
  steps: 3000
  lr: 2e-3

unet:
  network: {width: 32, blocks: [1, 2]}
  lr: 3e-3

memory_unet:
  network: {width: 16, blocks: [1, 1, 1]}
  batch_size: 4
  optimizer: soap
  lr: 3e-3

# The first learns its degradation, and is then trained through FiRe. The settings under `solvers` serve a run with
# objective=restoration, and are those that a search on BSDS500 images found for small networks of these kinds.
restormer_gauss:
  data: [demo, generated]
  augment: {candidates: 3, colours: 0.5}
  objective: solver
  network: {blocks: [1, 1, 1, 1], refinement: 0, expansion: 2}
  stages: [{share: 0.12, objective: restoration, patch_size: 32}, {share: 0.63, patch_size: 32}]
  steps: 800
  lr: 4e-3
  solvers:
    gaussian_blur: {lam: 14, gamma: 0.18, iterations: 20, shift: false, output: u, degradation: {sigma: [0.01, 1.7], noise: 0.057}}
    motion_blur: {lam: 75, gamma: 0.75, iterations: 20, shift: false, output: u, degradation: {sigma: [0.01, 0.5], noise: 0.006}}
    sr4: {lam: 23, gamma: 0.29, iterations: 20, shift: false, output: x, degradation: {sigma: [0.01, 3.7], noise: 0.048}}
    inpainting: {lam: 60, gamma: 0.09, iterations: 20, shift: false, output: u, degradation: {sigma: [0.01, 0.4], noise: 0.045}}

restormer_motion:
  degradation: {sigma: [0, 1]}  # so small a network learns little from the widest paths alone
  solvers:
    gaussian_blur: {lam: 4.6, gamma: 0.1, iterations: 20, shift: false, output: x, degradation: {sigma: [0, 0.06], noise: 0.005}}
    motion_blur: {lam: 75, gamma: 0.75, iterations: 20, shift: false, output: u, degradation: {sigma: [0, 0.03], noise: 0.006}}
    sr4: {lam: 22, gamma: 0.16, iterations: 20, shift: false, output: u, degradation: {sigma: [0, 0.35], noise: 0.099}}
    inpainting: {lam: 7.4, gamma: 0.02, iterations: 20, shift: false, output: u, degradation: {sigma: [0, 0.02], noise: 0.007}}

lama_random:
  solvers:
    gaussian_blur: {lam: 5.6, gamma: 0.61, iterations: 20, shift: false, output: x, degradation: {p: 0.55}}
    motion_blur: {lam: 7, gamma: 0.9, iterations: 20, shift: false, output: x, degradation: {p: 0.45}}
    sr4: {lam: 29, gamma: 0.8, iterations: 20, shift: false, output: x, degradation: {p: 0.6}}
    inpainting: {lam: 440, gamma: 0.2, iterations: 20, shift: false, output: u, degradation: {p: 0.4}}
