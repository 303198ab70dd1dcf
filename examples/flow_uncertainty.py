"""How uncertain is the flow through an aquifer whose permeability is known only statistically?

Monte Carlo: draw log-normal media, solve Darcy's equation in each, and collect the outflows.
"""

import matplotlib.pyplot as plt
import numpy as np

import distmono as dm

SAMPLES = 1000

# The head is 1 on the left side and 0 on the right, and nothing flows through the other two.
grid = dm.Grid((64, 64), ["dirichlet", "neumann"], placement="centres")
aquifer = dm.Darcy(grid, mean="harmonic", correlation_length=0.1, log_std=1.0)
permeability = aquifer.draw(SAMPLES, seed=0)["a"].numpy()

solution = dm.solve(aquifer.system(a=permeability, f=0, boundary={"x0": 1}))
outflow = solution.flux("x1")

low, median, high = np.quantile(outflow, [0.05, 0.5, 0.95])
print(solution)
print(f"The median outflow is {median:.2f}, and nine in ten lie between {low:.2f} and {high:.2f}.")

figure, (medium, spread, flows) = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
square = {"origin": "lower", "extent": (0, 1, 0, 1)}
figure.colorbar(medium.imshow(np.log(permeability[0]).T, **square), label="log permeability")
medium.contour(solution.u[0].T, levels=9, colors="white", linewidths=0.8, **square)
medium.set_title("One medium, and its heads")
figure.colorbar(spread.imshow(solution.u.std(0).T, cmap="magma", **square))
spread.set_title("Standard deviation of the head")
flows.hist(outflow, bins=40)
flows.set(title=f"Outflow in {SAMPLES:,} media", xlabel="outflow", ylabel="media")
figure.savefig("flow_uncertainty.png", dpi=110)
