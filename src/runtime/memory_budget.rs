//! One memory budget for all entries in flight.
//!
//! An entry waits for a single reservation, for its peak usage, so every holder can finish and deadlock is impossible.
//! Requests are served in FIFO order, so small maps cannot starve a large one.

use std::sync::{Arc, Condvar, Mutex};

use bytesize::ByteSize;

use crate::error::{Result, ensure};

/// A counting semaphore over bytes.
pub struct MemoryBudget {
    total_bytes: u64,
    state: Mutex<BudgetState>,
    state_changed: Condvar,
}

#[derive(Default)]
struct BudgetState {
    reserved_bytes: u64,
    next_ticket: u64,
    current_ticket: u64,
}

/// A guard that returns its bytes to the budget when dropped.
pub struct MemoryReservation {
    budget: Arc<MemoryBudget>,
    bytes: u64,
}

/// One reservation exceeds the total budget.
#[derive(Debug, thiserror::Error)]
#[error("the map needs {} of memory and the budget is {}", ByteSize(*.required_bytes), ByteSize(*.total_bytes))]
pub struct InsufficientMemory {
    /// The size of the reservation.
    pub required_bytes: u64,
    /// The size of the budget.
    pub total_bytes: u64,
}

impl MemoryBudget {
    /// Creates a budget of `total_bytes`.
    pub fn new(total_bytes: u64) -> Arc<MemoryBudget> {
        Arc::new(MemoryBudget { total_bytes, state: Mutex::default(), state_changed: Condvar::new() })
    }

    /// Blocks until `bytes` are free. Calling it from the compute pool can deadlock.
    pub fn reserve(self: &Arc<MemoryBudget>, bytes: u64) -> Result<MemoryReservation> {
        let total_bytes = self.total_bytes;
        ensure!(bytes <= total_bytes, OutOfMemory, InsufficientMemory { required_bytes: bytes, total_bytes });
        let mut state = self.state.lock().unwrap();
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        let must_wait =
            |state: &mut BudgetState| state.current_ticket != ticket || bytes > total_bytes - state.reserved_bytes;
        let mut state = self.state_changed.wait_while(state, must_wait).unwrap();
        state.reserved_bytes += bytes;
        state.current_ticket += 1;
        self.state_changed.notify_all();
        Ok(MemoryReservation { budget: self.clone(), bytes })
    }

    /// Reserves `bytes` if they are free and no request is waiting. It never blocks, so a holder may call it.
    pub fn try_reserve(self: &Arc<MemoryBudget>, bytes: u64) -> Option<MemoryReservation> {
        let mut state = self.state.lock().unwrap();
        let is_available =
            state.current_ticket == state.next_ticket && bytes <= self.total_bytes - state.reserved_bytes;
        is_available.then(|| {
            state.reserved_bytes += bytes;
            MemoryReservation { budget: self.clone(), bytes }
        })
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.budget.state.lock().unwrap().reserved_bytes -= self.bytes;
        self.budget.state_changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn concurrent_reservations_stay_within_budget() {
        let (budget, used_bytes) = (MemoryBudget::new(100), AtomicU64::new(0));
        std::thread::scope(|scope| {
            for seed in 0..8 {
                let (budget, used_bytes) = (&budget, &used_bytes);
                scope.spawn(move || {
                    let mut rng = StdRng::seed_from_u64(seed);
                    for bytes in (0..200).map(|_| rng.random_range(1..=100)) {
                        let _reservation = budget.reserve(bytes).unwrap();
                        assert!(used_bytes.fetch_add(bytes, SeqCst) + bytes <= 100);
                        std::thread::yield_now();
                        used_bytes.fetch_sub(bytes, SeqCst);
                    }
                });
            }
        });
        assert_eq!(budget.state.lock().unwrap().reserved_bytes, 0);
    }

    #[test]
    fn optional_reservation_takes_only_free_bytes_and_yields_to_a_waiting_request() {
        let budget = MemoryBudget::new(100);
        let reservation = budget.reserve(60).unwrap();
        assert!(budget.try_reserve(41).is_none() && budget.try_reserve(40).is_some());
        std::thread::scope(|scope| {
            scope.spawn(|| budget.reserve(50).unwrap());
            while budget.state.lock().unwrap().next_ticket < 2 {
                std::thread::yield_now();
            }
            let optional_reservation = budget.try_reserve(1);
            drop(reservation);
            assert!(optional_reservation.is_none());
        });
    }

    #[test]
    fn reservation_above_total_fails_with_both_sizes() {
        let error = MemoryBudget::new(1 << 20).reserve(3 << 30).err().unwrap();
        assert_eq!(error.to_string(), "the map needs 3.0 GiB of memory and the budget is 1.0 MiB");
    }
}
