# fire-train eval prior=scunet_jpeg images=FOLDER
# SCUNet on JPEG compression and noise
weights: scunet
degradation: {name: jpeg, quality: [20, 100], noise: [0, 0.1]}
# The settings of the authors' published code. It adds the noise before compressing; we add it after, as the paper writes.
solvers:
  gaussian_blur: {lam: 20, gamma: 1, iterations: 60, shift: true, degradation: {name: jpeg, quality: [40, 80]}}
  motion_blur: {lam: 20, gamma: 1, iterations: 60, shift: true, degradation: {name: jpeg, quality: [40, 80], noise: [0, 0.01]}}
  sr4: {lam: 50, gamma: 1, iterations: 80, shift: true, degradation: {name: jpeg, quality: [20, 60], noise: 0.05}}
