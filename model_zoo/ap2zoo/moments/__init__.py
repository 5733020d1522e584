"""How a mean and a variance pass through each kind of layer.

Equation numbers are those of Shekhovtsov and Flach, "Feed-forward Propagation in Probabilistic Neural
Networks with Categorical and Max Layers", ICLR 2019.
"""
