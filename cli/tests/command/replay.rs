use serde_json::json;

use crate::{MIB, Scratch};

#[test]
fn the_sample_replays_and_is_warm_by_the_third_pass() {
    let run = Scratch::with_sample().run("replay t.csv --backend host --passes 3 --json");
    let result = run.json();
    assert_eq!((run.status, &result["calls"], &result["error"]), (0, &json!(13_301), &json!(null)));
    let (live, held) =
        (result["peak_live_bytes"].as_u64().unwrap(), result["peak_held_bytes"].as_u64().unwrap());
    assert!(live == 3_522_523_938 && held >= live, "{result}");
    assert!(result["ns_per_call"].as_f64().unwrap() > 0.0);
    assert!(
        result["passes"][0]["mapping_calls"] != 0 && result["passes"][2]["mapping_calls"] == 0,
        "{result}"
    );
}

#[test]
fn a_refused_call_is_named_by_line_and_exits_1() {
    let scratch = Scratch::with_rows("1,0,allocate,0xa,4096,0\n\n1,0,allocate,0xb,104857600,0\n");
    let run = scratch.run("replay t.csv --backend host --limit 64MiB --json");
    assert_eq!((run.status, &run.json()["calls"]), (1, &json!(1)));
    assert!(run.errors.contains("t.csv: line 4: out of "), "{}", run.errors);
}

#[test]
fn a_trace_larger_than_ram_replays_under_a_limit_that_holds_it() {
    let third = (gpuarena::internal::base::ram_bytes().unwrap() as u64).next_multiple_of(2 * MIB);
    let rows: String = (1..=3).map(|block| format!("1,0,allocate,{block},{third},0\n")).collect();
    let scratch = Scratch::with_rows(&rows);
    for pages in ["virtual", "slabs"] {
        let replay = format!("replay t.csv --backend host --json --pages {pages}");
        let run = scratch.run(&format!("{replay} --limit {}", 3 * third));
        assert_eq!((run.status, &run.json()["peak_held_bytes"]), (0, &json!(3 * third)), "{}", run.errors);
        assert_eq!(scratch.run(&replay).status, 1);
    }
}

#[test]
fn bad_input_exits_2_with_its_cause() {
    let scratch = Scratch::with_rows("1,0,allocate,0xa,lots,0\n");
    for (arguments, cause) in [
        ("replay t.csv --backend host", "t.csv: line 2: Size is \"lots\""),
        ("replay missing.csv --backend host", "missing.csv: No such file"),
        ("replay . --backend host", "Is a directory"),
        ("replay t.csv --limit 8GiBs", "not a size"),
        ("replay t.csv --limit -1", "not a size"),
        ("replay t.csv --limt 1G", "--limit"),
        ("replay t.csv --passes 0", "--passes"),
    ] {
        let run = scratch.run(arguments);
        assert!(
            run.status == 2 && run.out.is_empty() && run.errors.contains(cause),
            "{arguments}: {}",
            run.errors
        );
    }
}

#[test]
fn a_log_with_many_streams_that_starts_mid_run_replays_and_says_what_it_skipped() {
    let scratch = Scratch::with_rows(
        "1,0,free,0x1,8,0\n1,0,allocate failure,(nil),99,0\n1,0,allocate,0xa,1048576,0x55d0\n\
         2,0,allocate,0xb,1048576,0x2\n1,0,allocate,(nil),0,0\n1,0,free,(nil),0,0\n\
         1,0,free,0xa,1048576,0x66e0\n1,0,allocate,0xc,8,0xffffffffffffffff\n",
    );
    let run = scratch.run("replay t.csv --backend host --json --passes 2");
    let result = run.json();
    assert_eq!((run.status, &result["calls"], &result["peak_live_bytes"]), (0, &json!(6), &json!(2 * MIB)));
    assert_eq!(result["skipped"]["unknown_frees"], json!({"rows": 1, "first_line": 2}));
    assert!(run.errors.contains("starts mid-run") && run.errors.contains("failed in the traced program"));
}

#[test]
fn the_sample_fills_98_percent_of_a_limit_on_every_pass() {
    let scratch = Scratch::with_sample();
    let roomy = scratch.run("replay t.csv --backend host --limit 8GiB --json --passes 20").json();
    let [live, held] = ["peak_live_bytes", "peak_held_bytes"].map(|key| roomy[key].as_u64().unwrap());
    assert!(live * 100 >= held * 97, "{live} of {held}");
    let tight =
        scratch.run(&format!("replay t.csv --backend host --json --passes 20 --limit {}", live * 100 / 98));
    assert_eq!(tight.status, 0, "{}", tight.errors);
    for result in [roomy, tight.json()] {
        assert!(
            result["passes"].as_array().unwrap()[2..].iter().all(|pass| pass["mapping_calls"] == 0),
            "{result}"
        );
    }
}

#[test]
fn a_header_alone_replays_no_calls() {
    let result = Scratch::with_rows("").run("replay t.csv --backend host --json").json();
    assert_eq!((&result["calls"], &result["ns_per_call"]), (&json!(0), &json!(0.0)));
}

#[test]
fn a_variable_left_from_recording_does_not_overwrite_the_trace() {
    let scratch = Scratch::with_rows("1,0,allocate,0xa,4096,0\n");
    let before = scratch.read("t.csv");
    for arguments in ["replay t.csv", "report t.csv", "info"] {
        assert_eq!(scratch.run_with_variable(arguments, "backend=host,trace=t.csv").status, 0);
    }
    assert_eq!(scratch.read("t.csv"), before);
}

#[test]
fn the_trace_of_a_replay_replays_the_same() {
    let scratch = Scratch::with_sample();
    let first = scratch.run("replay t.csv --backend host --json --trace again.csv").json();
    let second = scratch.run("replay again.csv --backend host --json").json();
    for field in ["calls", "peak_live_bytes", "peak_held_bytes", "mapping_calls", "skipped"] {
        assert_eq!(first[field], second[field], "{field}");
    }
}

/// The fixture is what version 0.1 wrote, and must stay readable.
#[test]
fn labels_pinned_memory_and_alignment_survive_a_replay() {
    let stored = include_str!("../fixtures/trace-0.1.csv");
    let scratch = Scratch::with_trace(stored);
    assert_eq!(scratch.run("replay t.csv --backend host --trace again.csv").status, 0);
    let allocations = |text: &str| {
        let trace = gpuarena_cli::trace::Trace::read(text.as_bytes(), None).unwrap();
        let label = |index| trace.names[index as usize].clone();
        trace.blocks.iter().map(|b| (b.size, b.is_pinned, b.alignment, label(b.label))).collect::<Vec<_>>()
    };
    let expected = [
        (1000, false, 0, "weights".into()),
        (8192, true, 4096, "=a,\"b\"\n".into()),
        (64, false, 0, String::new()),
    ];
    assert_eq!(allocations(stored), expected);
    assert_eq!(allocations(&scratch.read("again.csv")), expected);
}

#[test]
fn a_replay_holds_what_the_traced_pool_held_under_its_options() {
    let without_streams = std::fs::read_to_string(crate::SAMPLE).unwrap().replace(",0x0\n", ",-1\n");
    let scratch = Scratch::with_trace(&without_streams);
    let held = |arguments| {
        scratch.run(&format!("replay --backend host --json {arguments}")).json()["peak_held_bytes"].clone()
    };
    let real = held("t.csv --free-waits --max-idle 64M --trace again.csv");
    assert_eq!(held("again.csv"), real);
    assert_ne!(held("again.csv --max-idle default"), real);
}
