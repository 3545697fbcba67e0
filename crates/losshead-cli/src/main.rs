//! The `losshead` command.

mod align;
mod array_file;
mod bench;
mod ctc;
mod elements;
mod files;
mod info;
mod processor;
mod progress;
mod recording;
#[cfg(feature = "cuda")]
mod tune;
mod vocabulary;

use clap::Parser;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

/// Fast, exact and repeatable losses on NVIDIA GPUs and the CPU
#[derive(Parser)]
#[command(name = "losshead", version)]
enum Command {
    /// List the devices and libraries that were found, and what is missing
    Info,
    /// Score a transcript against a model's emissions
    Ctc(ctc::Arguments),
    /// Find when each word of a transcript is said
    Align(align::Arguments),
    /// Time the operations, each beside its hardware floor
    Bench(bench::Arguments),
    /// Race the ways in which a GPU can do an operation, and store the winners
    #[cfg(feature = "cuda")]
    Tune(tune::Arguments),
}

fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Info => Ok(info::report()),
        Command::Ctc(arguments) => ctc::run(&arguments),
        Command::Align(arguments) => align::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        #[cfg(feature = "cuda")]
        Command::Tune(arguments) => tune::run(&arguments),
    };
    let printed = report.and_then(|text| match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
