# fire-train eval recipe=table1 images=bsd20 problem.kernel=levin_1.npy
# Table 1: an ensemble in FiRe against DRP, DPIR and DiffPIR, beside the paper's BSD20 figures
recipe: table1
problem: [gaussian_blur, motion_blur, sr4]
clamp: false
paper_note: >-
  The paper's figures are for its own 20 images of BSD, which it does not list, so they are only a guide. The paper
  lists 20 iterations for DPIR and 30 for DRP. Here DPIR takes the 8 of its own schedule, and DRP 30 with its first
  prior and 5 with its second.

bundles:
  restormer_gauss: runs/restormer_gauss/prior.safetensors

methods:
  DRP:
    prior: [swinir_x3, swinir_x2]
    solver: {name: drp, gamma: [0.1, 0.05], stages: [30, 5], mu: 0.04, cg_iterations: 3}
    paper: {gaussian_blur: 26.18, motion_blur: 26.05, sr4: 23.65}
  FiRe-HQS:
    # The authors publish these settings for sr4 alone, and with SwinIR x3 where the paper says x2.
    prior:
      - scunet
      - {name: restormer_gauss, degradation: {name: gaussian_blur, sigma: [0.01, 0.1], noise: 0.005}}
      - swinir_x2
    solver: {name: fire, gamma: [0.5, 0.0833, 0.4167], lam: 100, iterations: 30, shift: false, output: u}
    paper: {gaussian_blur: 27.00, motion_blur: 31.67, sr4: 25.15}
  DPIR:
    prior: drunet
    solver: dpir
    paper: {gaussian_blur: 26.14, motion_blur: 30.95, sr4: 24.64}
  DiffPIR:
    prior: drunet
    solver: {name: diffpir, iterations: 20}
    paper: {gaussian_blur: 26.67, motion_blur: 30.85, sr4: 26.18}
