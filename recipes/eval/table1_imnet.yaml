# fire-train eval recipe=table1_imnet images=imnet100 problem.kernel=levin_1.npy
# Table 1, beside the paper's figures for its 100 ImageNet images
recipe: table1
paper_note: >-
  The paper's figures are for its own 100 images of ImageNet, which it does not list, so they are only a guide. The
  paper lists 20 iterations for DPIR and 30 for DRP. Here DPIR takes the 8 of its own schedule, and DRP 30 with its
  first prior and 5 with its second.
methods:
  DRP: {paper: {gaussian_blur: 25.48, motion_blur: 25.38, sr4: 23.23}}
  FiRe-HQS: {paper: {gaussian_blur: 25.80, motion_blur: 30.49, sr4: 23.92}}
  DPIR: {paper: {gaussian_blur: 25.18, motion_blur: 30.39, sr4: 23.60}}
  DiffPIR: {paper: {gaussian_blur: 25.32, motion_blur: 29.70, sr4: 23.89}}
