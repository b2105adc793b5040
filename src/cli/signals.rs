//! Signal handling. The first SIGINT or SIGTERM cancels the command; a second one terminates the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::error::Result;
use crate::runtime::CancellationToken;

/// The installed handlers for SIGINT and SIGTERM.
pub struct SignalHandlers {
    /// The number of the signal that was received, or 0.
    signal_number: Arc<AtomicUsize>,
    token: CancellationToken,
}

impl SignalHandlers {
    /// Installs the handlers.
    pub fn install_handlers() -> Result<SignalHandlers> {
        let (signal_number, is_received) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicBool::new(false)));
        for signal in [SIGINT, SIGTERM] {
            flag::register_conditional_default(signal, is_received.clone())?;
            flag::register_usize(signal, signal_number.clone(), signal as usize)?;
            flag::register(signal, is_received.clone())?;
        }
        Ok(SignalHandlers { signal_number, token: CancellationToken::from_flag(is_received) })
    }

    /// Returns the token that the first signal cancels.
    pub fn get_token(&self) -> &CancellationToken {
        &self.token
    }

    /// Returns whether a signal was received.
    pub fn is_received(&self) -> bool {
        self.token.is_cancelled()
    }

    /// Terminates the process with the received signal, if any, so that the parent process sees the cause.
    pub fn reraise_signal(&self) -> Result<()> {
        if self.is_received() {
            signal_hook::low_level::emulate_default_handler(self.signal_number.load(Ordering::Relaxed) as i32)?;
        }
        Ok(())
    }
}

/// Makes a write past `ulimit -f` fail with `EFBIG`. By default, SIGXFSZ terminates the process without a message.
pub fn ignore_file_size_signal() -> Result<()> {
    #[cfg(unix)]
    flag::register(signal_hook::consts::SIGXFSZ, Arc::default())?;
    Ok(())
}
