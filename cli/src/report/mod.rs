//! `gpuarena report`: one self-contained page about a trace.

mod analysis;
mod growth;
mod history;
mod prediction;
mod sites;

use std::ops::Range;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use gpuarena::internal::base::{Options, VERSION, log};
use serde::Serialize;

use crate::files::{Use, refuse_overwriting};
use crate::flags::OptionFlags;
use crate::pool::UNOBSERVED;
use crate::trace::{PoolState, Source};
use analysis::Analysis;
use growth::{Growth, growing_sites};
use history::History;
use prediction::Prediction;
use sites::{Sites, cut};

const LONGEST_FAILURE: usize = 20_000;
/// They share one scope, and each uses only those before it.
const SCRIPTS: [&str; 7] = [
    include_str!("page/basics.js"),
    include_str!("page/state.js"),
    include_str!("page/timeline.js"),
    include_str!("page/flame.js"),
    include_str!("page/tables.js"),
    include_str!("page/map.js"),
    include_str!("page/page.js"),
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    trace: Source,
    /// The page to write
    #[arg(short, long, value_name = "PAGE", default_value = "report.html")]
    output: PathBuf,
    /// Chart only these calls, to see a part of a long trace in full detail
    #[arg(long, value_name = "FROM..TO", value_parser = range_of_calls)]
    calls: Option<Range<usize>>,
    #[command(flatten)]
    options: OptionFlags,
}

#[derive(Serialize)]
struct Report {
    gpuarena: &'static str,
    trace: String,
    options: String,
    calls: usize,
    microseconds: u64,
    place_name: &'static str,
    notes: Vec<String>,
    has_call_stacks: bool,
    pool: Option<PoolState>,
    history: History,
    growing: Vec<Growth>,
    #[serde(flatten)]
    sites: Sites,
    #[serde(flatten)]
    analysis: Analysis,
    #[serde(flatten)]
    prediction: Prediction,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { trace: source, output, calls, options } = arguments;
    let given = Options::resolve(&format!("{UNOBSERVED},{}", options.text()))?;
    refuse_overwriting(&[Use::trace(&source.path)], Some(Use::path("the page", output)), &given)?;
    let started = Instant::now();
    let trace = source.open()?;
    let count = trace.calls.len();
    let calls = calls.as_ref().map_or(0..count, |calls| calls.start..calls.end.min(count));
    ensure!(
        calls.start == 0 || calls.start < count,
        "--calls starts at {}, and the trace has {count} calls",
        calls.start
    );
    let sites = Sites::of(&trace);
    let (analysis, history) = (Analysis::of(&trace, &sites), History::of(&trace, &sites, calls.clone()));
    let mut notes = trace.notes();
    let options = format!("{},{}", trace.policy, options.text()).trim_matches(',').to_owned();
    // The order of a snapshot's blocks is not one in which anything happened.
    let (growing, prediction) = match trace.pool {
        Some(_) => Default::default(),
        None => (
            growing_sites(&trace, &sites, calls),
            Prediction::of(&trace, &options, &history, started, &mut notes)?,
        ),
    };
    notes.iter().for_each(|note| log::warn(note));
    let brief = |pool: &PoolState| PoolState {
        failure: pool.failure.as_ref().map(|text| cut(text, LONGEST_FAILURE)),
        ..*pool
    };
    let report = Report {
        gpuarena: VERSION,
        trace: source.path.file_name().unwrap_or_default().to_string_lossy().into(),
        options,
        calls: count,
        microseconds: trace.calls.last().map_or(0, |call| call.microseconds),
        place_name: trace.place_name(),
        notes,
        has_call_stacks: trace.blocks.iter().any(|block| block.stack != 0),
        pool: trace.pool.as_ref().map(brief),
        history,
        growing,
        sites,
        analysis,
        prediction,
    };
    std::fs::write(output, page(&report)?).with_context(|| format!("cannot write {}", output.display()))?;
    log::warn(&format!("wrote {}", output.display()));
    Ok(ExitCode::SUCCESS)
}

/// Either end may be left out.
fn range_of_calls(text: &str) -> Result<Range<usize>, &'static str> {
    let end = |text: &str, missing| match text.replace([',', '_', ' '], "") {
        digits if digits.is_empty() => Some(missing),
        digits => digits.parse().ok(),
    };
    let range = text.split_once("..").and_then(|(from, to)| Some(end(from, 0)?..end(to, usize::MAX)?));
    range.filter(|range| !range.is_empty()).ok_or("write the lower and the higher number, as in 5000..20000")
}

/// The data goes in last, so that nothing in it is taken for a placeholder, and with no `<`, so that nothing
/// in it ends its element.
fn page(report: &Report) -> Result<String> {
    Ok(include_str!("page/page.html")
        .replace("/*STYLE*/", include_str!("page/page.css"))
        .replace("/*SCRIPT*/", &SCRIPTS.join("\n"))
        .replace("/*DATA*/", &serde_json::to_string(report)?.replace('<', "\\u003c")))
}
