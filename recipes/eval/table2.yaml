# fire-train eval recipe=table2 images=set3c problem.kernel=levin_1.npy
# Table 2: single priors in PnP, ShaRP and FiRe, beside the paper's figures
recipe: table2
problem: [gaussian_blur, motion_blur, sr4]
clamp: false
paper_note: The paper's figures are for Set3C and Levin's kernel number 1, and compare only with results on those.

# Where the three training recipes leave their bundles. Change one with bundles.NAME=FILE.
bundles:
  restormer_gauss: runs/restormer_gauss/prior.safetensors
  restormer_motion: runs/restormer_motion/prior.safetensors
  lama_random: runs/lama_random/prior.safetensors

methods:
  none:
    prior: identity
    paper: {gaussian_blur: 21.57, motion_blur: 19.48, sr4: 21.69}
  PnP DRUNet:
    prior: drunet
    solver: pnp
    paper: {gaussian_blur: 25.93, motion_blur: 27.95, sr4: 22.54}
  PnP SCUNet:
    prior: scunet
    solver: pnp
    paper: {gaussian_blur: 23.91, motion_blur: 30.19, sr4: 23.05}
  ShaRP LaMa random:
    prior: lama_random
    solver: sharp
    paper: {gaussian_blur: 23.42, motion_blur: 23.27, sr4: 21.96}
  ShaRP Restormer Gaussian:
    prior: restormer_gauss
    solver: sharp
    paper: {gaussian_blur: 27.14, motion_blur: 28.12, sr4: 23.16}
  ShaRP SwinIR x2:
    prior: swinir_x2
    solver: sharp
    paper: {gaussian_blur: 26.01, motion_blur: 26.66, sr4: 23.24}
  FiRe LaMa random:
    prior: lama_random
    paper: {gaussian_blur: 24.72, motion_blur: 26.19, sr4: 21.80}
  FiRe LaMa brush:
    prior: lama_brush
    paper: {gaussian_blur: 24.37, motion_blur: 24.35, sr4: 21.83}
  FiRe Restormer Gaussian:
    prior: restormer_gauss
    paper: {gaussian_blur: 27.01, motion_blur: 29.83, sr4: 24.29}
  FiRe Restormer motion:
    prior: restormer_motion
    paper: {gaussian_blur: 25.92, motion_blur: 29.17, sr4: 21.17}
  FiRe SCUNet:
    prior: scunet
    paper: {gaussian_blur: 28.03, motion_blur: 30.84, sr4: 24.30}
  FiRe SCUNet JPEG:
    prior: scunet_jpeg
    paper: {gaussian_blur: 27.19, motion_blur: 31.23, sr4: 24.01}
  FiRe SwinIR x2:
    prior: swinir_x2
    paper: {gaussian_blur: 28.19, motion_blur: 27.17, sr4: 24.02}
  FiRe SwinIR x3:
    prior: swinir_x3
    paper: {gaussian_blur: 27.31, motion_blur: 26.84, sr4: 24.77}
