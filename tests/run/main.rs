//! `stanchion run` and the operator commands on one machine, through the real binary.

#[path = "../common/mod.rs"]
mod common;

mod blame;
mod checkpoint_files;
mod checkpoints;
mod dialects;
mod ending;
mod failover;
mod hosts;
mod inject;
mod input;
mod joining;
mod manual;
mod migration;
mod notify;
mod operator;
mod options;
mod ownership;
mod placement;
mod pmi;
mod pmix;
mod recovery;
mod rendezvous;
mod report;
mod restart_budget;
mod resume;
mod sdk;
mod sensors;
mod state_directory;
mod streams;
mod surroundings;
mod takeover_input;
mod terminal;
mod users;
mod watching;
