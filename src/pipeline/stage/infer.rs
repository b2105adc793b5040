//! The infer stage: runs the network on a map.

use super::attempt::Attempt;
use super::load::LoadedMap;
use crate::detect::Proposals;
use crate::error::{ErrorKind, Result};
use crate::pipeline::context::PipelineContext;
use crate::runtime::measure_seconds;

/// A map with the network's output.
pub struct InferredMap {
    pub proposals: Proposals,
    pub map: LoadedMap,
}

pub fn infer_map(context: &PipelineContext, attempt: &mut Attempt, map: LoadedMap) -> Result<InferredMap> {
    let (seconds, infer) = (&mut attempt.row.seconds.infer_seconds, || context.detector.infer_proposals(&map.prepared));
    // Waiting for a GPU must not occupy a thread of the pool.
    let is_on_cpu = context.detector.get_device_name().starts_with("cpu");
    let proposals =
        if is_on_cpu { context.pool.install_timed(seconds, infer) } else { measure_seconds(seconds, infer) };
    let proposals = proposals.map_err(|error| error.confine_to_entry(ErrorKind::Detection))?;
    attempt.row.device = proposals.get_device_name().into();
    Ok(InferredMap { proposals, map })
}
