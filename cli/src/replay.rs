//! `gpuarena replay`: the time and the memory that a trace takes.

use std::fmt::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;
use gpuarena::internal::base::{Bytes, Options, log};
use serde::Serialize;

use crate::files::{Use, refuse_overwriting};
use crate::flags::OptionFlags;
use crate::player::{Player, Script};
use crate::pool::UNOBSERVED;
use crate::trace::{Skipped, Source};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    trace: Source,
    /// Replay this many times on one pool; the first pass is cold, and the later ones warm
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    options: OptionFlags,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Pass {
    calls: usize,
    ns_per_call: f64,
    mapping_calls: u64,
}

#[derive(Serialize)]
struct Outcome<'a> {
    backend: String,
    device: String,
    /// The last pass.
    #[serde(flatten)]
    last: Pass,
    peak_live_bytes: u64,
    peak_held_bytes: u64,
    passes: Vec<Pass>,
    skipped: &'a Skipped,
    error: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let given = Options::resolve(&format!("{UNOBSERVED},{}", arguments.options.text()))?;
    refuse_overwriting(&[Use::trace(&arguments.trace.path)], Some(Use::standard_output()), &given)?;
    let trace = arguments.trace.open()?;
    trace.notes().iter().for_each(|note| log::warn(note));
    let script = Script::new(&trace);
    if !trace.policy.is_empty() {
        log::warn(&format!(
            "the trace was recorded with {}, which applies unless a flag overrides it",
            trace.policy
        ));
    }
    let options = format!("{UNOBSERVED},{},{}", trace.policy, arguments.options.text());
    let mut player = Player::new(&script, &options)?;
    let (mut passes, mut error) = (Vec::new(), None);
    while passes.len() < arguments.passes as usize && error.is_none() {
        if !passes.is_empty() {
            player.free_leftovers()?;
        }
        let mapped_before = player.pool.stats()?.mapping_calls;
        let start = Instant::now();
        let refusal = player.play(0..trace.calls.len()).err();
        let nanoseconds = start.elapsed().as_nanos() as f64;
        let calls = refusal.as_ref().map_or(trace.calls.len(), |refusal| refusal.call);
        let ns_per_call = if calls == 0 { 0.0 } else { (10.0 * nanoseconds / calls as f64).round() / 10.0 };
        passes.push(Pass {
            calls,
            ns_per_call,
            mapping_calls: player.pool.stats()?.mapping_calls - mapped_before,
        });
        error = refusal.map(|refusal| refusal.message);
    }
    let (stats, pool) = (player.pool.stats()?, player.pool.describe()?);
    let outcome = Outcome {
        backend: pool.backend,
        device: pool.name,
        last: passes.last().copied().unwrap_or_default(),
        peak_live_bytes: stats.peak_live_bytes,
        peak_held_bytes: stats.peak_held_bytes,
        passes,
        skipped: &trace.skipped,
        error,
    };
    crate::print(&if arguments.json {
        serde_json::to_string_pretty(&outcome)? + "\n"
    } else {
        outcome.text()?
    })?;
    let Some(error) = outcome.error else { return Ok(ExitCode::SUCCESS) };
    log::warn(&format!("{}: {error}", arguments.trace.path.display()));
    Ok(ExitCode::FAILURE)
}

impl Outcome<'_> {
    fn text(&self) -> Result<String> {
        let (live, held) = (self.peak_live_bytes as usize, self.peak_held_bytes as usize);
        let mut out = format!("backend    {} ({})\n", self.backend, self.device);
        let ending = if self.error.is_some() { ", then one failed" } else { "" };
        writeln!(out, "calls      {}{ending}", self.last.calls)?;
        writeln!(out, "peak live  {}", Bytes(live))?;
        writeln!(out, "peak held  {} ({:.1}% live)", Bytes(held), 100.0 * live as f64 / held.max(1) as f64)?;
        for (Pass { ns_per_call, mapping_calls, .. }, number) in self.passes.iter().zip(1..) {
            writeln!(out, "pass {number:<5} {ns_per_call:.1} ns per call, {mapping_calls} mapping calls")?;
        }
        Ok(out)
    }
}
