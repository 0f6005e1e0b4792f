# fire-train eval recipe=usrnet images=bsd68 problem.kernel=kernels_12.mat
# Table 1 of USRNet (Zhang, Van Gool and Timofte 2020): blur by 12 kernels, then downsampling by 2, 3 and 4
recipe: usrnet
problem:
  - {name: sr2, noise: 0}
  - {name: sr3, noise: [0, 0.01, 0.03]}
  - {name: sr4, noise: 0}
needs: kernel
quantize: true
border: scale_squared
paper_note: USRNet's own figures are for the 68 colour images of BSD68, and compare only with results on those.
