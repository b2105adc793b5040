//! Conversion of a panic to an error, so that a bug fails one entry instead of the whole command.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::error::{Result, bail};

/// Runs `work`, and returns a panic in it as an error of kind `Internal`.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        bail!(Internal, "a bug in crai-batch; please report it: {}", message.unwrap_or("panic"))
    })
}
