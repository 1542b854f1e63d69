//! A program with a worker, for the tests of signals and standard input.
//!
//! - `trainer SIGNAL` handles the signal of that number. It then needs its worker in order to save.
//! - `trainer sum` adds up the lines of its standard input in its main loop, until the line `end`.
//! - `trainer settings` reads one line before its main loop, and runs until the file `go` exists.
//! - `trainer records [early]` checkpoints after each line, and fails at the line `fail` in epoch 0.
//!   With `early`, it reads a heading before it joins.

use std::io::{BufRead, BufReader, Write, stdin};
use std::process::{Command, Stdio};
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};

type Result = std::result::Result<(), Box<dyn std::error::Error>>;

async fn save_on_signal(number: i32) -> Result {
    let mut signals = signal(SignalKind::from_raw(number))?;
    let mut worker = Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut requests, responses) = (worker.stdin.take().unwrap(), worker.stdout.take().unwrap());
    println!("ready");
    signals.recv().await;
    writeln!(requests, "batch")?;
    let batch = BufReader::new(responses).lines().next().ok_or("the worker has died")??;
    println!("saved {batch}");
    drop(requests);
    Ok(worker.wait().map(drop)?)
}

fn run_main_loop(reads_in_loop: bool) -> Result {
    let mut job = stanchion_sdk::join()?;
    let (mut lines, mut sum) = (stdin().lines(), [0; 8]);
    if let Some(snapshot) = job.restore()? {
        snapshot.read_into("sum", &mut sum)?;
    }
    if !reads_in_loop {
        println!("settings {}", lines.next().ok_or("no settings")??);
    }
    loop {
        if job.checkpoint_due()? {
            job.checkpoint(&[("sum", &sum)])?;
        }
        if reads_in_loop {
            let Ok(value) = lines.next().ok_or("no end")??.parse::<u64>() else { break };
            sum = (u64::from_le_bytes(sum) + value).to_le_bytes();
        } else if std::path::Path::new("go").exists() {
            break;
        } else {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    println!("sum {}", u64::from_le_bytes(sum));
    Ok(())
}

fn sum_records() -> Result {
    let (mut lines, mut sum) = (stdin().lines(), [0; 8]);
    if std::env::args().nth(2).is_some() {
        lines.next();
    }
    let mut job = stanchion_sdk::join()?;
    if let Some(snapshot) = job.restore()? {
        snapshot.read_into("sum", &mut sum)?;
    }
    for line in lines {
        let line = line?;
        if line == "fail" && job.epoch() == 0 {
            return Err("the record is bad".into());
        }
        sum = (u64::from_le_bytes(sum) + line.parse().unwrap_or(0)).to_le_bytes();
        job.checkpoint(&[("sum", &sum)])?;
    }
    println!("sum {}", u64::from_le_bytes(sum));
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result {
    match std::env::args().nth(1).ok_or("no argument")?.as_str() {
        "sum" => run_main_loop(true),
        "records" => sum_records(),
        "settings" => run_main_loop(false),
        number => save_on_signal(number.parse()?).await,
    }
}
