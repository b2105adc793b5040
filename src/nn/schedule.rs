//! The order in which all backends compute a network's planes, and the buffers that store them.
//!
//! The network advances along z in slabs. Each tensor is stored in a ring buffer of planes (plane `z` in slot `z %
//! plane_count`) that is just deep enough for its consumers. No plane is computed twice, and the result does not depend
//! on the slab thickness. Per-map normalization needs a complete tensor, so such a network has one slab.

use std::ops::Range;

use super::Network;
use crate::error::Result;
use crate::geometry::GridShape;

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Copies planes of the input into its ring buffer.
    Load(Range<usize>),
    /// Computes planes of a layer's output.
    Layer(usize, Range<usize>),
    /// Copies planes of the output to the caller.
    Store(Range<usize>),
}

impl Step {
    pub fn planes(&self) -> Range<usize> {
        let (Step::Load(planes) | Step::Layer(_, planes) | Step::Store(planes)) = self;
        planes.clone()
    }
}

/// The storage of one tensor.
#[derive(Clone, Copy, Debug)]
pub struct RingBuffer {
    pub size: GridShape,
    pub plane_count: usize,
    pub buffer_index: usize,
}

#[derive(Debug)]
pub struct Schedule {
    pub steps: Vec<Step>,
    /// The ring buffer of each tensor.
    pub rings: Vec<RingBuffer>,
    /// The size of each buffer in bytes. Tensors with disjoint lifetimes share a buffer.
    pub buffer_sizes: Vec<usize>,
}

impl Schedule {
    /// Plans slabs of `slab` output planes. `plane_bytes(tensor, size)` returns the size of a plane in the backend's
    /// layout.
    pub fn new(
        network: &Network,
        input: GridShape,
        slab: usize,
        plane_bytes: impl Fn(usize, GridShape) -> usize,
    ) -> Result<Schedule> {
        let sizes = network.infer_sizes(input)?;
        let steps = plan_steps(network, &sizes, slab);
        let mut rings: Vec<RingBuffer> =
            sizes.iter().map(|&size| RingBuffer { size, plane_count: 1, buffer_index: 0 }).collect();
        let mut written = vec![0usize; sizes.len()];
        let (mut first_use, mut last_use) = (vec![usize::MAX; sizes.len()], vec![0; sizes.len()]);
        for (time, step) in steps.iter().enumerate() {
            let (reads, write) = list_accesses(network, step);
            if let Some((tensor, planes)) = &write {
                written[*tensor] = planes.end;
            }
            for (tensor, planes) in reads.into_iter().chain(write) {
                rings[tensor].plane_count = rings[tensor].plane_count.max(written[tensor].saturating_sub(planes.start));
                (first_use[tensor], last_use[tensor]) = (first_use[tensor].min(time), time);
            }
        }
        let (mut buffers, mut free_from) = (Vec::new(), Vec::new());
        for (tensor, ring) in rings.iter_mut().enumerate() {
            let bytes = ring.plane_count * plane_bytes(tensor, ring.size);
            let usable = (0..buffers.len()).filter(|&b| free_from[b] <= first_use[tensor] && buffers[b] >= bytes);
            ring.buffer_index = usable.min_by_key(|&b| buffers[b]).unwrap_or(buffers.len());
            if ring.buffer_index == buffers.len() {
                buffers.push(bytes);
                free_from.push(0);
            }
            // The input buffer is small and is never reused, so that benchmarks can repeat the layers without reloading
            // it.
            free_from[ring.buffer_index] = if tensor == 0 { usize::MAX } else { last_use[tensor] + 1 };
        }
        Ok(Schedule { steps, rings, buffer_sizes: buffers })
    }

    pub fn get_total_bytes(&self) -> usize {
        self.buffer_sizes.iter().sum()
    }

    /// Returns the size in bytes of the complete f32 output.
    pub fn get_output_bytes(&self, network: &Network) -> usize {
        let last = network.output_index();
        self.rings[last].size.iter().product::<usize>() * network.channels(last) * size_of::<f32>()
    }
}

fn plan_steps(network: &Network, sizes: &[GridShape], slab: usize) -> Vec<Step> {
    let depth = sizes[network.output_index()][2];
    let is_single_slab = slab >= depth || network.needs_full_input();
    // The end of the plane range of each tensor that is required to compute the output up to `end`.
    let required_ends = |end: isize| {
        let mut required_ends = vec![isize::MIN / 4; sizes.len()];
        required_ends[network.output_index()] = end;
        for (index, layer) in network.layers().iter().enumerate().rev() {
            let end = required_ends[index + 1].max(-(1 << 32));
            for &tensor in &layer.inputs {
                required_ends[tensor] = required_ends[tensor].max(layer.get_input_plane_range(end - 1..end).end);
            }
            if let Some(tensor) = layer.residual() {
                required_ends[tensor] = required_ends[tensor].max(end);
            }
        }
        required_ends
    };
    // Starting before plane 0 keeps the first slab as thin as the others, which minimizes the ring buffer depth.
    let mut end = if is_single_slab { depth as isize } else { 0 };
    while !is_single_slab && required_ends(end - slab as isize)[0] > 0 {
        end -= slab as isize;
    }
    let mut computed_ends = vec![0; sizes.len()];
    let mut steps = Vec::new();
    while computed_ends[network.output_index()] < depth {
        for (tensor, required_end) in required_ends(end).into_iter().enumerate() {
            let last = sizes[tensor][2];
            let planes = computed_ends[tensor]..if is_single_slab {
                last
            } else {
                required_end.clamp(0, last as isize) as usize
            };
            if planes.is_empty() {
                continue;
            }
            computed_ends[tensor] = planes.end;
            steps.push(if tensor == 0 { Step::Load(planes.clone()) } else { Step::Layer(tensor - 1, planes.clone()) });
            if tensor == network.output_index() {
                steps.push(Step::Store(planes));
            }
        }
        end = end.saturating_add_unsigned(slab);
    }
    steps
}

type Access = (usize, Range<usize>);

/// Returns the planes that `step` reads, which may extend past the end of a tensor, and the planes that it writes.
fn list_accesses(network: &Network, step: &Step) -> (Vec<Access>, Option<Access>) {
    match step {
        Step::Load(planes) => (Vec::new(), Some((0, planes.clone()))),
        Step::Store(planes) => (vec![(network.output_index(), planes.clone())], None),
        Step::Layer(index, planes) => {
            let layer = &network.layers()[*index];
            let input_planes = layer.get_input_plane_range(planes.start as isize..planes.end as isize);
            let inputs = layer
                .inputs
                .iter()
                .map(|&tensor| (tensor, input_planes.start.max(0) as usize..input_planes.end as usize));
            let reads = inputs.chain(layer.residual().map(|tensor| (tensor, planes.clone())));
            (reads.collect(), Some((index + 1, planes.clone())))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::model::architecture;

    #[test]
    fn each_plane_is_computed_once_and_retained_until_read() {
        let narrow = architecture::ChannelWidths { levels: [2; 4], up: 2, merge: 2, last: 2 };
        for (layers, depth) in [(architecture::build_compact(), 200), (architecture::build_published(narrow), 45)] {
            let network = Network::random(layers, 0).unwrap();
            for slab in [1, 2, 3, 7, usize::MAX] {
                let schedule = Schedule::new(&network, [8, 8, depth], slab, |_, _| 1).unwrap();
                let slot = |tensor: usize, z: usize| {
                    (schedule.rings[tensor].buffer_index, z % schedule.rings[tensor].plane_count)
                };
                let mut stored = HashMap::new();
                let mut next = vec![0; schedule.rings.len()];
                for step in &schedule.steps {
                    let (reads, write) = list_accesses(&network, step);
                    if let Some((tensor, planes)) = write {
                        assert_eq!(std::mem::replace(&mut next[tensor], planes.end), planes.start);
                        stored.extend(planes.map(|z| (slot(tensor, z), (tensor, z))));
                    }
                    for (tensor, planes) in reads {
                        for z in planes.filter(|&z| z < schedule.rings[tensor].size[2]) {
                            assert_eq!(stored.get(&slot(tensor, z)), Some(&(tensor, z)), "slab {slab}, {step:?}");
                        }
                    }
                }
                assert_eq!(next[network.output_index()], depth / 4);
            }
        }
    }

    #[test]
    fn memory_does_not_grow_with_depth() {
        let network = Network::random(architecture::build_compact(), 0).unwrap();
        let bytes = |depth| Schedule::new(&network, [8, 8, depth], 2, |_, _| 1).unwrap().get_total_bytes();
        assert_eq!(bytes(160), bytes(1600));
        assert!(bytes(160) < 100);
    }
}
