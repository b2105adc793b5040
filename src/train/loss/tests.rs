use rand::{Rng, SeedableRng, rngs::SmallRng};

use super::gradient::subtract;
use super::*;
use crate::detect;
use crate::geometry::{GridShape, Kind, Volume, compute_pose_error, create_pose};
use crate::model::{Calibration, Family};
use crate::train::samples::Label;

fn create_sample(size: GridShape) -> Sample {
    let label = |kind, centre, quaternion| Label { kind, pose: create_pose(centre, quaternion) };
    let antibodies = vec![
        label(Kind::Fv, [10.3, 12.9, 20.1], [0.3, -0.8, 0.1, 0.5]),
        label(Kind::Vhh, [61.0, 17.7, 9.2], [-0.2, 0.1, 0.9, 0.4]),
        label(Kind::Fv, [36.0, -19.0, 9.0], [1.0, 0.0, 0.0, 0.0]),
    ];
    let grid = |phase: usize| Volume::from_fn(size.map(|n| n / 4), |[x, y, z]| ((x + y + z + phase) % 5) as f32 / 4.0);
    Sample { input: Volume::zeros(size), antibodies, contents: Some([0, 1, 2].map(grid)) }
}

fn create_cases() -> [(Family, BatchLoss, Sample, Output); 3] {
    let mut rng = SmallRng::seed_from_u64(1);
    let mut output = |channels: usize| Output {
        size: [10, 4, 4],
        channel_count: channels,
        data: (0..160 * channels).map(|_| rng.random_range(-3.0..2.0)).collect(),
    };
    let (even, odd) = (create_sample([40, 16, 16]), create_sample([43, 17, 18]));
    [
        (Family::Compact, BatchLoss::for_compact_network(std::slice::from_ref(&even)), even, output(20)),
        (
            Family::Published,
            BatchLoss::Published { sample_count: 2, transport_weight: 1.5, twist_axis: TwistAxis::Z },
            odd.clone(),
            output(10),
        ),
        (
            Family::Published,
            BatchLoss::Published { sample_count: 1, transport_weight: 0.0, twist_axis: TwistAxis::Y },
            odd,
            output(10),
        ),
    ]
}

#[test]
fn loss_gradients_match_finite_differences() {
    let mut rng = SmallRng::seed_from_u64(2);
    for (family, objective, sample, output) in create_cases() {
        let (_, gradient) = objective.compute_sample_loss(&sample, &output);
        for channel in 0..output.channel_count {
            let [mut above, mut below] = [output.clone(), output.clone()];
            for index in (channel..output.data.len()).step_by(output.channel_count) {
                let step = rng.random_range(-1e-3..1e-3);
                (above.data[index], below.data[index]) = (output.data[index] + step, output.data[index] - step);
            }
            let expected = objective.compute_sample_loss(&sample, &above).0.compute_total()
                - objective.compute_sample_loss(&sample, &below).0.compute_total();
            let parts = (0..output.data.len())
                .map(|index| f64::from((above.data[index] - below.data[index]) * gradient.data[index]));
            let (actual, scale) = (parts.clone().sum::<f64>(), parts.map(|part| part * part).sum::<f64>().sqrt());
            assert!((actual - expected).abs() < 1e-3 * scale, "{family:?} {channel}: {actual}, expected {expected}");
        }
    }
}

#[test]
fn loss_minimizer_decodes_to_true_poses() {
    for (family, objective, sample, mut output) in create_cases() {
        for iteration in 0..300 {
            let (_, gradient) = objective.compute_sample_loss(&sample, &output);
            let step = 0.3 * 0.98f32.powi(iteration);
            for (cell, derivatives) in
                output.data.chunks_mut(output.channel_count).zip(gradient.data.chunks(output.channel_count))
            {
                cell.iter_mut()
                    .zip(derivatives)
                    .filter(|(_, derivative)| **derivative != 0.0)
                    .for_each(|(v, s)| *v -= step * s.signum());
            }
        }
        let mut calibration = Calibration::for_family(family);
        if let BatchLoss::Published { twist_axis, .. } = objective {
            calibration.twist_axis = twist_axis;
        }
        let actual = detect::decode_network_output(family, &calibration, sample.input.size, output);
        assert_eq!(actual.iter().filter(|candidate| candidate.accepted).count(), 2, "{family:?}");
        for label in &sample.antibodies[..2] {
            let is_match = |candidate: &detect::Candidate| {
                let (distance, angle) = compute_pose_error(&candidate.pose, &label.pose);
                candidate.kind == label.kind && distance < 0.1 && angle < 1.0
            };
            assert!(actual.iter().any(is_match), "{family:?}: {label:?} is not in {actual:?}");
        }
    }
}

#[test]
fn direction_target_is_the_selected_template_axis() {
    let (mut sample, mut output) = (create_sample([8; 3]), Output::zeros([2; 3], 10));
    sample.antibodies = vec![Label { kind: Kind::Fv, pose: create_pose([1.0; 3], [1.0, 0.0, 0.0, 0.0]) }];
    output.data[4..7].copy_from_slice(&[0.0, 1.0, 0.0]);
    let [z_loss, y_loss] = [TwistAxis::Z, TwistAxis::Y].map(|twist_axis| {
        let loss = BatchLoss::Published { sample_count: 1, transport_weight: 0.0, twist_axis };
        loss.compute_sample_loss(&sample, &output).0.direction
    });
    assert!((z_loss - 0.2).abs() < 1e-12 && y_loss.abs() < 1e-12, "{z_loss} {y_loss}");
}

#[test]
fn published_loss_terms_have_documented_weights() {
    let (mut sample, mut output) = (create_sample([8; 3]), Output::zeros([2; 3], 10));
    sample.antibodies = vec![Label { kind: Kind::Vhh, pose: create_pose([1.0, 2.0, 2.0], [1.0, 0.0, 0.0, 0.0]) }];
    output.data[4..9].copy_from_slice(&[0.0, 3.0, 0.0, -1.0, 0.0]);
    let (terms, _) = BatchLoss::Published { sample_count: 1, transport_weight: 0.0, twist_axis: TwistAxis::Z }
        .compute_sample_loss(&sample, &output);
    let log_2 = 2f64.ln();
    let expected = [(30.0 + 7.0) / 8.0 * log_2 / 16.0, 0.0, 0.2 * 0.3 * 3.0, 0.2 * 5.0, 0.2 * 2.0, 0.2 * log_2];
    let actual = [terms.occupancy, terms.transport, terms.offset, terms.direction, terms.twist, terms.kind];
    assert!(subtract(actual, expected).iter().all(|error| error.abs() < 1e-12), "{actual:?}");
}
