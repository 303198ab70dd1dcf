"""The figures that ours are compared with."""

MEASURES = (
    "error",
    "auc",
    "residual",
    "residual_auc",
    *(f"mode{k}_{kind}" for k in (1, 5, 10) for kind in ("error", "auc")),
)

# The means of the paper's Tables 1, 2 and 5 to 9, in thousandths, with "-" for less than 0.001.
# A number in place of a family is the size of an ensemble. The 0.012 of poisson-2d with Jacobi
# is read as mode 5's AUC: as mode 10's final error it would exceed that mode's AUC.
_TABLES = """
poisson-1d  jacobi       only    0.19 128.66 7.775 5156.608 1.124 732.713 - 0.076 - -
poisson-1d  jacobi       hints   0.01 22.71 4.871 2511.313 0.059 128.076 0.001 0.348 - 0.041
poisson-1d  jacobi       learned 0.001 1.12 5.684 2505.155 0.006 4.152 - 0.192 - 0.025
poisson-1d  gauss-seidel only    0.05 80.55 2.001 3272.362 0.285 458.834 - 0.223 - 0.096
poisson-1d  gauss-seidel hints   0.003 17.8 2.749 904.028 0.017 100.582 0.001 0.176 - 0.049
poisson-1d  gauss-seidel learned - 0.674 0.012 170.604 0.002 2.661 - 0.12 - 0.026
poisson-1d  two-grid     only    0.05 20.51 1.961 819.828 0.282 116.885 - 0.043 - 0.013
poisson-1d  two-grid     hints   0.002 7.64 0.138 354.601 0.014 43.405 - 0.027 - 0.009
poisson-1d  two-grid     learned - 0.24 0.019 61.195 0.003 0.999 - 0.029 - 0.008
poisson-2d  jacobi       only    0.07 115.5 2.842 4979.462 0.05 382.094 - 0.012 - -
poisson-2d  jacobi       hints   0.18 65.75 94.061 6194.836 0.296 227.594 0.003 0.169 0.001 0.03
poisson-2d  jacobi       learned 0.01 18.48 1.225 2097.546 0.009 114.046 - 0.105 - 0.014
poisson-2d  gauss-seidel only    0.005 61.67 0.202 2686.598 - 196.347 - 0.014 - 0.001
poisson-2d  gauss-seidel hints   0.174 56.63 115.382 4945.064 0.258 168.877 0.003 0.162 0.001 0.052
poisson-2d  gauss-seidel learned 0.001 9.9 0.027 998.784 - 62.858 - 0.09 - 0.014
poisson-2d  two-grid     only    0.002 10.97 0.093 460.981 0.001 25.497 - 0.003 - -
poisson-2d  two-grid     hints   0.079 15.02 3.246 1414.353 0.078 31.289 - 0.035 - 0.01
poisson-2d  two-grid     learned 0.001 2.58 0.022 284.36 - 13.358 - 0.031 - 0.007
screened-1d jacobi       only    0.22 146.57 8.89 5077.502 1.253 835.102 - 0.078 - 0.001
screened-1d jacobi       hints   0.048 29.36 23.035 6860.808 0.099 140.399 0.004 0.576 0.001 0.088
screened-1d jacobi       learned 0.025 8.105 14.339 5967.264 0.023 15.089 - 0.577 - 0.078
screened-1d gauss-seidel only    0.054 91.153 2.209 3767.204 0.307 519.339 - 0.242 - 0.105
screened-1d gauss-seidel hints   0.041 26.638 5.727 1193.716 0.07 127.525 0.003 0.296 0.001 0.105
screened-1d gauss-seidel learned 0.015 5.157 0.035 250.746 0.004 7.034 - 0.179 - 0.058
screened-1d two-grid     only    0.05 22.042 2.017 899.308 0.283 125.54 - 0.043 - 0.013
screened-1d two-grid     hints   0.023 9.872 0.49 451.287 0.055 52.357 - 0.054 - 0.023
screened-1d two-grid     learned 0.016 1.784 0.053 99.709 0.007 2.678 - 0.041 - 0.016
screened-2d jacobi       only    0.066 110.485 2.653 4885.359 0.028 372.63 - 0.012 - -
screened-2d jacobi       hints   0.11 115.84 24.066 5486.311 0.493 427.437 0.007 0.119 0.002 0.026
screened-2d jacobi       learned 0.066 110.485 2.653 4885.359 0.028 372.63 - 0.012 - -
screened-2d gauss-seidel only    0.005 58.801 0.176 2625.785 - 191.408 - 0.014 - 0.001
screened-2d gauss-seidel hints   0.056 64.445 23.431 3181.072 0.309 233.092 0.007 0.119 0.002 0.024
screened-2d gauss-seidel learned 0.005 58.801 0.176 2625.785 - 191.408 - 0.014 - 0.001
screened-2d two-grid     only    0.011 10.745 0.081 448.77 0.001 24.863 - 0.002 - -
screened-2d two-grid     hints   0.026 11.763 0.653 640.516 0.074 32.657 - 0.051 - 0.009
screened-2d two-grid     learned 0.011 10.745 0.081 448.77 0.001 24.863 - 0.002 - -
poisson-1d  2            learned 0.002 1.717 0.121 473.906 0.013 5.549 - 0.396 - 0.057
poisson-1d  3            learned 0.002 1.434 0.078 360.389 0.01 5.007 - 0.293 - 0.04
poisson-1d  4            learned 0.002 1.337 0.067 328.62 0.009 4.779 - 0.263 - 0.036
poisson-1d  5            learned 0.001 1.293 0.061 319.509 0.008 4.654 - 0.257 - 0.036
poisson-1d  6            learned 0.001 1.121 0.045 288.867 0.006 4.174 - 0.212 - 0.029
screened-1d 2            learned 0.018 6.665 0.321 679.886 0.035 15.082 - 0.608 - 0.115
screened-1d 3            learned 0.017 6.31 0.21 530.239 0.027 13.577 - 0.449 - 0.082
screened-1d 4            learned 0.017 6.182 0.181 490.084 0.024 12.943 - 0.399 - 0.072
screened-1d 5            learned 0.017 6.113 0.166 470.193 0.022 12.571 - 0.376 - 0.068
screened-1d 6            learned 0.017 6.098 0.165 487.057 0.022 12.535 - 0.355 - 0.061
"""

PAPER: dict[tuple[str, str, str], dict[str, float | None]] = {
    (problem, family, method): {
        measure: None if value == "-" else float(f"{value}e-3")
        for measure, value in zip(MEASURES, values, strict=True)
    }
    for problem, family, method, *values in map(str.split, _TABLES.strip().splitlines())
}
"""By problem, family or size, and method, in plain units."""

INDEPENDENT = {
    ("poisson-1d", "jacobi"): {"error": 0.161e-3, "auc": 105.4e-3},
    ("poisson-1d", "gauss-seidel"): {"error": 0.0407e-3, "auc": 66.1e-3},
    ("poisson-2d", "jacobi"): {"error": 0.0643e-3, "auc": 102.0e-3},
    ("poisson-2d", "gauss-seidel"): {"error": 0.0045e-3, "auc": 54.7e-3},
}
"""The classical rows by a separate implementation, on 2,000 samples in 1D and 500 in 2D."""


def paper_gain(problem: str, family: str) -> float:
    alone, routed = (PAPER[problem, family, method]["auc"] for method in ("only", "learned"))
    assert alone is not None
    assert routed is not None
    return alone / routed
