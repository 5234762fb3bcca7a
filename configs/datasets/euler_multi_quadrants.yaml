# 5.2 TB, 512x512. The paper's Euler is both sets together.
#   the-well-download --base-path WELL --dataset euler_multi_quadrants_openBC
#   the-well-download --base-path WELL --dataset euler_multi_quadrants_periodicBC
parts:
  - euler_multi_quadrants_openBC
  - euler_multi_quadrants_periodicBC
