//! The device that a caller requests.

use std::fmt;
use std::str::FromStr;

use crate::error::{Error, Result, bail};

/// The device on which a network runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Device {
    /// The CPU at first, and every working GPU once the workload outweighs their start-up time.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal, or all visible GPUs.
    Cuda(Option<usize>),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Device> {
        let lowercase = text.to_ascii_lowercase();
        Ok(match (lowercase.as_str(), lowercase.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Device::Auto,
            ("cpu", _) => Device::Cpu,
            ("cuda", _) => Device::Cuda(None),
            (_, Some(Ok(ordinal))) => Device::Cuda(Some(ordinal)),
            _ => bail!(InvalidArgument, "invalid device `{text}`: expected auto, cpu, cuda or cuda:N"),
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Device::Auto => f.write_str("auto"),
            Device::Cpu => f.write_str("cpu"),
            Device::Cuda(None) => f.write_str("cuda"),
            Device::Cuda(Some(ordinal)) => write!(f, "cuda:{ordinal}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_round_trips_through_text() {
        for device in [Device::Auto, Device::Cpu, Device::Cuda(None), Device::Cuda(Some(3))] {
            assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
        }
        assert!("cuda:x".parse::<Device>().is_err());
    }
}
