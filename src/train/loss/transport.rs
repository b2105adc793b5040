//! The debiased Sinkhorn divergence (Feydy et al. 2019) between a grid of masses and a few of its cells.
//!
//! Lengths are in cells, so the cost is ½‖x − y‖² and the temperature is 1 until the result is scaled. Sinkhorn's own
//! iteration would need thousands of iterations to move mass between distant peaks. With few targets their potentials are
//! a small concave problem, which Newton's method solves exactly.

use nalgebra::{DMatrix, DVector};

use crate::geometry::{GridShape, iter_indices};

/// The distance in cells beyond which the Gibbs kernel is below 10⁻¹⁷.
const KERNEL_RADIUS: usize = 8;
/// Each iteration at least halves the error of a symmetric potential.
const SYMMETRIC_ITERATION_COUNT: usize = 24;
const MAX_NEWTON_ITERATIONS: usize = 50;

/// Returns the divergence between `masses` and equal masses in the cells `targets`, and its gradient with respect to
/// `masses`, which must be positive. Both distributions are normalised, and lie in a power-of-two grid of unit edge
/// length with a blur of one cell.
pub fn compute_divergence(size: GridShape, masses: &[f64], targets: &[usize]) -> (f64, Vec<f64>) {
    let total: f64 = masses.iter().sum();
    let source: Vec<f64> = masses.iter().map(|mass| mass / total).collect();
    let mut target = vec![0.0; masses.len()];
    targets.iter().for_each(|&cell| target[cell] = 1.0 / targets.len() as f64);

    let cross_solution = TransportProblem::new(size, &source, targets).solve();
    let potential: Vec<f64> = cross_solution
        .cell_potentials
        .iter()
        .zip(compute_symmetric_potential(size, &source))
        .map(|(f, self_potential)| f - self_potential)
        .collect();
    let mean: f64 = source.iter().zip(&potential).map(|(mass, f)| mass * f).sum();
    let self_potential = compute_symmetric_potential(size, &target);
    let value = mean + cross_solution.target_potentials.mean()
        - targets.iter().map(|&cell| target[cell] * self_potential[cell]).sum::<f64>();
    let scale = (size.into_iter().fold(1, usize::max).next_power_of_two() as f64).powi(-2);
    (scale * value, potential.iter().map(|f| scale * (f - mean) / total).collect())
}

/// Returns the potential of the transport from `masses` to itself.
fn compute_symmetric_potential(size: GridShape, masses: &[f64]) -> Vec<f64> {
    let mut scaling = vec![1.0; masses.len()];
    for _ in 0..SYMMETRIC_ITERATION_COUNT {
        let scaled = masses.iter().zip(&scaling).map(|(mass, u)| mass * u).collect();
        let blurred = (0..3).fold(scaled, |values: Vec<f64>, axis| apply_gibbs_kernel(size, axis, &values));
        scaling.iter_mut().zip(blurred).for_each(|(u, sum): (&mut f64, f64)| *u = (*u / sum.max(1e-100)).sqrt());
    }
    scaling.into_iter().map(f64::ln).collect()
}

fn apply_gibbs_kernel(size: GridShape, axis: usize, values: &[f64]) -> Vec<f64> {
    let (mut blurred, stride) = (values.to_vec(), size[..axis].iter().product::<usize>());
    for shift in 1..size[axis].min(KERNEL_RADIUS + 1) {
        let (weight, distance) = ((-0.5 * (shift * shift) as f64).exp(), shift * stride);
        for (output, input) in blurred.chunks_mut(stride * size[axis]).zip(values.chunks(stride * size[axis])) {
            output.iter_mut().zip(&input[distance..]).for_each(|(sum, value)| *sum += weight * value);
            output[distance..].iter_mut().zip(input).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    blurred
}

struct TransportProblem<'a> {
    masses: &'a [f64],
    /// A row for each target, and a column for each cell.
    costs: DMatrix<f64>,
}

/// The potentials of the targets, with the optimal potentials of the cells for them.
struct DualSolution {
    target_potentials: DVector<f64>,
    cell_potentials: Vec<f64>,
    value: f64,
    /// The fraction of each cell's mass that each target receives.
    fractions: DMatrix<f64>,
}

impl<'a> TransportProblem<'a> {
    fn new(size: GridShape, masses: &'a [f64], targets: &[usize]) -> TransportProblem<'a> {
        let cells: Vec<[usize; 3]> = iter_indices(size).collect();
        let compute_cost =
            |k: usize, i: usize| (0..3).map(|a| cells[targets[k]][a].abs_diff(cells[i][a]).pow(2)).sum::<usize>();
        TransportProblem {
            masses,
            costs: DMatrix::from_fn(targets.len(), cells.len(), |k, i| 0.5 * compute_cost(k, i) as f64),
        }
    }

    fn evaluate_dual(&self, target_potentials: DVector<f64>, temperature: f64) -> DualSolution {
        let (mut fractions, count) = (self.costs.clone(), target_potentials.len());
        let compute_soft_minimum = |column: &mut [f64]| {
            column.iter_mut().zip(&target_potentials).for_each(|(cost, g)| *cost -= g);
            let min_cost = column.iter().copied().fold(f64::INFINITY, f64::min);
            column.iter_mut().for_each(|cost| *cost = ((min_cost - *cost) / temperature).exp());
            let sum: f64 = column.iter().sum();
            column.iter_mut().for_each(|fraction| *fraction /= sum);
            min_cost - temperature * (sum / count as f64).ln()
        };
        let cell_potentials: Vec<f64> = fractions.as_mut_slice().chunks_mut(count).map(compute_soft_minimum).collect();
        let value =
            target_potentials.mean() + self.masses.iter().zip(&cell_potentials).map(|(mass, f)| mass * f).sum::<f64>();
        DualSolution { target_potentials, cell_potentials, value, fractions }
    }

    /// Anneals the temperature from the largest cost to 1, and starts each solve from the previous solution.
    fn solve(&self) -> DualSolution {
        let mut temperature = self.costs.max().max(1.0);
        let mut dual = self.maximize_dual(DVector::zeros(self.costs.nrows()), temperature);
        while temperature > 1.0 {
            temperature = (temperature / 4.0).max(1.0);
            dual = self.maximize_dual(dual.target_potentials, temperature);
        }
        dual
    }

    fn maximize_dual(&self, start: DVector<f64>, temperature: f64) -> DualSolution {
        let (count, mut dual) = (start.len(), self.evaluate_dual(start, temperature));
        for _ in 0..MAX_NEWTON_ITERATIONS {
            let mut plan = dual.fractions.clone();
            plan.column_iter_mut().zip(self.masses).for_each(|(mut column, &mass)| column *= mass);
            let received = plan.column_sum();
            let residual = (-&received).add_scalar(1.0 / count as f64);
            if residual.norm() < 1e-7 {
                break;
            }
            // The damping limits a step to 20 temperatures where the dual is flat.
            let hessian = DMatrix::from_diagonal(&received.add_scalar(residual.norm() / 20.0))
                - plan * dual.fractions.transpose();
            let Some(step) = hessian.cholesky().map(|factors| factors.solve(&residual) * temperature) else { break };
            let mut line_search = (0..20).map(|halvings| {
                self.evaluate_dual(&dual.target_potentials + &step * 0.5f64.powi(halvings), temperature)
            });
            let Some(improved) = line_search.find(|next| next.value > dual.value) else { break };
            dual = improved;
        }
        dual
    }
}
