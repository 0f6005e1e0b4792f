# fire-train eval recipe=levin images=set3c problem.kernel=Levin09.mat
# Levin's 8 camera-shake kernels at three noise levels: FiRe against Wiener's filter and total variation
recipe: levin
problem:
  - {name: blur, noise: [0.01, 0.03, 0.05]}
needs: kernel
solver: [fire, wiener, tv]
