"""Channel, mobility, access schemes, delay and energy. Plain NumPy, in SI units.

Equation numbers refer to Li, Wei, Liu, Lin and Chan, "Joint Job Assignment and Resource Allocation for Multi-Job
Wireless Federated Learning", called paper 1.
"""
