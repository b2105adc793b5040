//! Numerical building blocks that are independent of maps and antibodies.

pub mod fft;
pub mod interpolate;
pub mod regression;
pub mod rigid_fit;
pub mod simd;
pub mod statistics;
