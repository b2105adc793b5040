//! Training on the CPU. The result does not depend on the number of threads.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use rayon::prelude::*;

use super::optimizer::update_parameters;
use super::state::{TrainingBackend, TrainingState, create_step_row, get_sample_seed};
use crate::error::Result;
use crate::nn::cpu::GradientBackend;
use crate::nn::{Output, Tensors};
use crate::train::curves::CurvePoint;
use crate::train::recipe::Recipe;
use crate::train::samples::{DataSplit, Sample, SampleSource};
use crate::train::symmetry::WeightTies;

pub(super) struct CpuBackend {
    recipe: Recipe,
    state: TrainingState,
    source: Arc<dyn SampleSource>,
    gradient_backend: Box<dyn GradientBackend>,
    gradient: Tensors,
    ties: Option<WeightTies>,
}

impl CpuBackend {
    pub fn new(recipe: &Recipe, state: TrainingState, source: Arc<dyn SampleSource>) -> CpuBackend {
        CpuBackend {
            recipe: recipe.clone(),
            source,
            gradient_backend: recipe.select_cpu_target().create_gradient_backend(),
            gradient: state.parameters.values.zeros_like(),
            ties: recipe.has_tied_weights.then(|| WeightTies::new(&state.parameters)),
            state,
        }
    }
}

impl TrainingBackend for CpuBackend {
    fn get_name(&self) -> String {
        self.recipe.select_cpu_target().name()
    }

    fn run_step(&mut self) -> Result<CurvePoint> {
        let (start_time, step, recipe, source) = (Instant::now(), self.state.step + 1, &self.recipe, &self.source);
        let draw_sample = |index| {
            source.draw_sample(DataSplit::Training, recipe.get_extent(step), get_sample_seed(recipe, step, index))
        };
        let batch: Vec<Sample> =
            (0..recipe.batch_size).into_par_iter().with_max_len(1).map(draw_sample).collect::<Result<_>>()?;

        let (objective, sample_terms) = (recipe.build_loss(&batch), vec![OnceLock::new(); batch.len()]);
        let compute_output_gradient = |index: usize, output: &Output| {
            let (terms, output_gradient) = objective.compute_sample_loss(&batch[index], output);
            sample_terms[index].get_or_init(|| terms);
            output_gradient
        };
        let inputs: Vec<_> = batch.iter().map(|sample| &sample.input).collect();
        let parameters = &self.state.parameters;
        self.gradient_backend.compute_gradient(parameters, &inputs, &compute_output_gradient, &mut self.gradient)?;
        if let Some(ties) = &self.ties {
            ties.average_orbits(&mut self.gradient);
        }
        let gradient_norm = update_parameters(recipe, &mut self.state, &self.gradient)?;
        let terms = sample_terms.into_iter().filter_map(OnceLock::into_inner).sum();
        Ok(create_step_row(recipe, step, start_time, terms, gradient_norm))
    }

    fn export_state(&self) -> Result<TrainingState> {
        Ok(self.state.clone())
    }
}
