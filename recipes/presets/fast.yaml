# fire-train recipe=restormer_gauss preset=fast
# Muon, a decaying rate and weight averaging, in a quarter of the steps
all:
  optimizer: muon
  schedule: decay
  lr: 1e-3
  weight_average: 0.03
  keep: best

scratch:
  lr: 3e-3

restormer_gauss: {steps: 22_500}
restormer_motion: {steps: 22_500}
lama_random: {steps: 75_000}
unet_cpu: {steps: 3_000, lr: 1.2e-3}
