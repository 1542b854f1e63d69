//! Runs blocking work off the actors' thread.

use std::sync::{Arc, Mutex};

use tokio::sync::oneshot;

/// Starts `work` at once on a new thread, and returns a future of its result, which may be dropped.
///
/// If `ulimit -u` allows no further thread, `work` runs on the calling thread. Tokio's function of
/// this name panics in that case.
pub fn spawn_blocking<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
    work: F,
) -> impl Future<Output = T> + use<T, F> {
    let (sender, receiver) = oneshot::channel();
    let task = Arc::new(Mutex::new(Some(move || _ = sender.send(work()))));
    let run_task = move || task.lock().ok().and_then(|mut task| task.take()).map(|task| task());
    if std::thread::Builder::new().spawn(run_task.clone()).is_err() {
        run_task();
    }
    async { receiver.await.expect("a panic ends the process") }
}
