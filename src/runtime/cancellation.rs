//! Cooperative cancellation.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::error::{Result, ensure};

/// A flag that asks long-running work to stop. Clones share the flag.
#[derive(Clone, Debug, Default)]
pub struct CancellationToken {
    flag: Arc<AtomicBool>,
    parent: Option<Arc<CancellationToken>>,
}

impl CancellationToken {
    /// The interval at which a blocked thread checks the token. A signal handler cannot wake a thread safely.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

    /// Creates a token that is not cancelled.
    pub fn new() -> CancellationToken {
        CancellationToken::default()
    }

    /// Creates a token that is cancelled when `flag` is set, for example by a signal handler.
    pub fn from_flag(flag: Arc<AtomicBool>) -> CancellationToken {
        CancellationToken { flag, parent: None }
    }

    /// Creates a token that is cancelled with this one. Cancelling the child does not cancel this one.
    pub fn create_child(&self) -> CancellationToken {
        CancellationToken { flag: Arc::default(), parent: Some(Arc::new(self.clone())) }
    }

    /// Requests cancellation.
    pub fn cancel(&self) {
        self.flag.store(true, Ordering::Relaxed);
    }

    /// Returns whether cancellation was requested.
    pub fn is_cancelled(&self) -> bool {
        self.flag.load(Ordering::Relaxed) || self.parent.as_ref().is_some_and(|parent| parent.is_cancelled())
    }

    /// Fails with [`ErrorKind::Cancelled`](crate::error::ErrorKind::Cancelled) if cancellation was requested.
    pub fn check(&self) -> Result<()> {
        ensure!(!self.is_cancelled(), Cancelled, "the operation was cancelled");
        Ok(())
    }

    /// Sleeps for `duration`, and fails like [`CancellationToken::check`] as soon as cancellation is requested.
    pub fn sleep(&self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        while let Some(remaining) = duration.checked_sub(start.elapsed()) {
            self.check()?;
            std::thread::sleep(remaining.min(Self::POLL_INTERVAL));
        }
        self.check()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;

    #[test]
    fn cancellation_propagates_from_parent_to_child_only() {
        let parent = CancellationToken::new();
        let (first, second) = (parent.create_child(), parent.create_child());
        first.cancel();
        assert!(!parent.is_cancelled() && !second.is_cancelled());
        parent.cancel();
        assert_eq!(second.sleep(Duration::from_secs(3600)).unwrap_err().kind(), ErrorKind::Cancelled);
    }
}
