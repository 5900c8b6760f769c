"""Model-predictive control of an upright pendulum, with a polynomial as the model.

Needs CasADi. Run: python examples/pendulum_mpc.py
"""

import casadi
import numpy as np
from scipy.integrate import solve_ivp

import polycast as pc

PERIOD, MAX_TORQUE, MAX_RATE = 0.05, 8.0, 1.0


def pendulum(x, u):
    """dx/dt, with the angle measured from upright."""
    angle, rate = x
    return np.stack([rate, 9.81 * np.sin(angle) - 0.1 * rate + u[0]])


def build_controller():
    # (angle, rate, torque) -> the state one period later. A learnt step, from pc.approximate or
    # pc.taylor, goes in the same place.
    step = pc.dynamics.flow_map(pendulum, at=[0, 0], controls=[0], time=PERIOD, order=5)
    problem = pc.dynamics.control_problem(
        step, horizon=20, inequalities=f"-{MAX_RATE} <= x1 <= {MAX_RATE}"
    )
    angle, rate, torque = problem.states[:, 0], problem.states[:, 1], problem.controls
    problem.opti.subject_to(problem.opti.bounded(-MAX_TORQUE, torque, MAX_TORQUE))
    problem.add_cost(20 * casadi.sumsqr(angle) + casadi.sumsqr(rate) + 0.01 * casadi.sumsqr(torque))
    return problem


def simulate(start=(0.7, 0.0), steps=40):
    """Apply the first torque of each plan to the true pendulum. Returns (states, torques)."""
    problem, states, torques = build_controller(), [np.array(start)], []
    for _ in range(steps):
        torques.append(problem.solve(states[-1]).controls[0])
        path = solve_ivp(lambda t, x: pendulum(x, torques[-1]), (0, PERIOD), states[-1], rtol=1e-9)
        states.append(path.y[:, -1])
    return np.array(states), np.array(torques)


if __name__ == "__main__":
    states, torques = simulate()
    print(" time   angle    rate  torque")
    for k in range(0, len(torques), 3):
        print(f"{k * PERIOD:5.2f} {states[k, 0]:7.3f} {states[k, 1]:7.3f} {torques[k, 0]:7.3f}")
