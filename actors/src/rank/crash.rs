//! How long a crashed rank may go on saving its evidence: a core dump, or the work of a wrapper.

use std::time::Duration;

use stanchion_protocol::Time;

/// A file server may stall for a while in the middle of a core dump.
const CORE_DUMP_IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The grace period applies if it is longer.
const WRAPPER_IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const WRAPPER_TIMEOUT: Duration = Duration::from_secs(600);
/// Less than both of these within the idle timeout is a polling loop, and no progress.
const MIN_CPU_TIME: Duration = Duration::from_secs(1);
const MIN_WRITTEN_BYTES: u64 = 1 << 20;

/// The state of all processes of a rank.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessSample {
    pub is_dumping_core: bool,
    /// The program has exited, and the wrapper that started it has not.
    pub is_wrapper_left: bool,
    pub cpu_time: Duration,
    pub written_bytes: u64,
}

pub struct CrashProgress {
    start_time: Time,
    progress_time: Time,
    baseline: ProcessSample,
}

impl CrashProgress {
    pub fn new(now: Time, sample: ProcessSample) -> Self {
        Self { start_time: now, progress_time: now, baseline: sample }
    }

    /// Records `sample`, and returns true if the core dump or the wrapper gets more time.
    pub fn record_sample(&mut self, now: Time, sample: ProcessSample, grace: Duration) -> bool {
        let has_written = sample.written_bytes >= self.baseline.written_bytes + MIN_WRITTEN_BYTES;
        let has_computed = sample.cpu_time >= self.baseline.cpu_time + MIN_CPU_TIME;
        if sample.is_dumping_core != self.baseline.is_dumping_core {
            *self = Self::new(now, sample);
        } else if has_written || has_computed && !sample.is_dumping_core {
            (self.progress_time, self.baseline) = (now, sample);
        }
        // The counters fall when a process exits and no process of the rank reaps it.
        self.baseline.cpu_time = self.baseline.cpu_time.min(sample.cpu_time);
        self.baseline.written_bytes = self.baseline.written_bytes.min(sample.written_bytes);
        let idle_time = now - self.progress_time;
        if sample.is_dumping_core {
            return idle_time < CORE_DUMP_IDLE_TIMEOUT;
        }
        sample.is_wrapper_left
            && idle_time < WRAPPER_IDLE_TIMEOUT.max(grace)
            && now - self.start_time < WRAPPER_TIMEOUT.max(grace)
    }
}
