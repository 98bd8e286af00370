use super::*;

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const PLAIN: &str = "Thread,Time,Action,Pointer,Size,Stream
7,04:14:07.012626,allocate,0x55caff82c900,1000,0
7,04:14:07.012630,allocate,0x55caff82d000,2500000,0x5a10
7,04:14:07.012700,free,0x55caff82c900,1000,0
";

fn read(text: impl AsRef<[u8]>) -> Trace {
    Trace::read(text.as_ref(), None).unwrap()
}

fn refusal(text: impl AsRef<[u8]>) -> String {
    Trace::read(text.as_ref(), None).unwrap_err().to_string()
}

/// Each call as its signed size and its stream.
fn calls(trace: &Trace) -> Vec<(i128, usize)> {
    let sign = |call: &Call| if call.is_free { -1 } else { 1 };
    let stream = |call: &Call| trace.streams[call.stream as usize].0;
    trace.calls.iter().map(|call| (sign(call) * trace.block_of(call).size as i128, stream(call))).collect()
}

fn map_rows(change: impl Fn(Vec<&str>) -> String) -> String {
    PLAIN.lines().map(|line| change(line.split(',').collect()) + "\n").collect()
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let utf16 = |text: String| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let texts = [
        PLAIN.to_owned(),
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.trim_end().into(),
        format!("\u{feff}{PLAIN}"),
        format!("sep=;\n{}", PLAIN.replace(',', ";")),
        PLAIN.replace(',', "\t"),
        PLAIN.replace(',', " , "),
        PLAIN.to_uppercase(),
        PLAIN.to_lowercase(),
        PLAIN.replace('\n', "\n\n,,,,,\n  \n# a remark\n"),
        PLAIN.replace('\n', ",,\n"),
        format!("Run 3, \"big\" model; size, time\n\n{PLAIN}"),
        format!("{PLAIN}\u{feff}{HEADER}"),
        format!("{PLAIN}\0\0\0"),
        format!("```csv\n{PLAIN}```\n"),
        PLAIN.replace("2500000", "\"2,500,000\"").replace(",1000,0", ",1000.0,0.0"),
        PLAIN.replace("04:14:07.012626", "14:07.0"),
        map_rows(|cells| format!("\"{}\"", cells.join("\", \""))),
        map_rows(|cells| cells.into_iter().rev().collect::<Vec<_>>().join(",")),
        map_rows(|cells| format!("\"a, b\",{}", cells[2..].join(","))),
    ];
    let encoded = [utf16(format!("\u{feff}{PLAIN}")), utf16(PLAIN.into())];
    for bytes in texts.map(String::into_bytes).into_iter().chain(encoded) {
        let (trace, shown) = (read(&bytes), String::from_utf8_lossy(&bytes));
        assert_eq!(calls(&trace), [(1000, 0), (2_500_000, 0x5a10), (-1000, 0)], "{shown}");
        assert_eq!(trace.skipped, Skipped::default(), "{shown}");
    }
}

#[test]
fn a_damaged_row_is_named_by_line_with_any_line_end() {
    for (row, cause) in [
        ("7,0,allocate,0x10,12x,0", "Size is \"12x\""),
        ("7,0,allocate,0x10,-4,0", "Size is \"-4\""),
        ("7,0,allocate,0x10,,0", "Size is \"\""),
        ("7,0,allocate,0x10,99999999999999999999,0", "Size is"),
        ("7,0,allocate,0x10,512.000,0", "thousands or decimals"),
        ("7,0,allocate,0x10,1.2E+11,0", "rounded"),
        ("7,0,allocate,zebra,4,0", "Pointer is \"zebra\""),
        ("7,0,allocate,0x10,4,main", "Stream is \"main\""),
        ("7,0,resize,0x10,4,0", "Action is \"resize\""),
        ("7,0,allocate,0x10,4", "this row has 5"),
        ("7,0,allocate,0x10,1,024,0", "this row has 7"),
        ("7,0,allocate,0x10,4,\"0", "quote is not closed"),
    ] {
        for end in ["\n", "\r\n", "\r"] {
            let message = refusal(format!("title\n{PLAIN}\n{row}\n7,0,free,0x10,4,0\n").replace('\n', end));
            assert!(message.starts_with("line 7: ") && message.contains(cause), "{row}: {message}");
        }
    }
}

#[test]
fn a_file_that_is_no_trace_says_what_is_missing() {
    assert!(refusal("\n").contains("empty"));
    assert!(refusal(&PLAIN[HEADER.len()..]).contains("no line is a header"));
    assert!(refusal(PLAIN.replace("Size", "Weight")).starts_with("line 1: the header has no Size column"));
    assert!(refusal(PLAIN.replace("Thread", "size")).contains("two Size columns"));
    assert!(refusal(b"\x1f\x8b\x08").contains("gzip"));
}

#[test]
fn a_line_may_be_as_long_as_the_limit_and_no_longer() {
    let start = "Action,Pointer,Size,Label\nallocate,a,1,";
    let with_length = |length| format!("{start}{}\n", "x".repeat(length - "allocate,a,1,".len()));
    assert_eq!(read(with_length(16 << 20)).calls.len(), 1);
    assert!(refusal(with_length((16 << 20) + 1)).starts_with("line 2: it is longer than 16 MiB"));
}

#[test]
fn a_row_may_have_as_many_delimiters_as_the_limit_and_no_more() {
    for cell in ["", "\"\""] {
        let row =
            |count: usize| format!("{HEADER}1,0,allocate,a,1,0{}\n", format!(",{cell}").repeat(count - 5));
        assert_eq!(read(row(250_000)).calls.len(), 1);
        assert!(refusal(row(250_001)).starts_with("line 2: it has more than 250000 delimiters"));
    }
}

#[test]
fn a_log_that_starts_mid_run_says_what_it_skipped() {
    let rows = "1,0,free,0xa0,8,0\n1,0,free,0xb0,8,0\n1,0,allocate failure,(nil),99,0\n\
                1,0,allocate,0xa0,16,0\n1,0,allocate,0xa0,32,0\n1,0,free,0x";
    let trace = read(format!("{HEADER}{rows}"));
    assert_eq!(calls(&trace), [(16, 0), (-16, 0), (32, 0)]);
    let notes = trace.notes();
    let starts: Vec<_> = notes.iter().map(|note| note.split(':').next().unwrap()).collect();
    let expected = [
        "skipped 2 rows (the first on line 2)",
        "skipped 1 row (line 4)",
        "added a free before 1 row (line 6)",
        "skipped 1 row (line 7)",
    ];
    assert_eq!(starts, expected);
}

#[test]
fn zero_byte_calls_are_calls() {
    let trace = read(format!("{HEADER}1,0,allocate,(nil),0,0\n1,0,allocate,0x0,0,0\n1,0,free,(nil),0,0\n"));
    assert_eq!((trace.calls.len(), trace.skipped), (3, Skipped::default()));
}

#[test]
fn the_per_thread_stream_is_another_in_each_thread() {
    let trace = read(format!("{HEADER}1,0,allocate,a,1,0x2\n2,0,allocate,b,1,0x2\n1,0,free,b,1,0x2\n"));
    assert_eq!(trace.calls.iter().map(|call| call.stream).collect::<Vec<_>>(), [0, 1, 0]);
}

#[test]
fn a_free_names_the_other_streams_that_used_its_block() {
    let rows = "Action,Pointer,Size,Stream,UsedOn\nallocate,0xa,8,0x10,\nfree,0xa,8,0x10,0x0 + 0x20\n";
    let trace = read(rows);
    let uses: Vec<_> =
        trace.other_uses.iter().map(|&(call, stream)| (call, trace.streams[stream as usize].0)).collect();
    assert_eq!(uses, [(1, 0), (1, 0x20)]);
    assert!(refusal(rows.replace("0x20", "two")).starts_with("line 3: UsedOn is"));
}

#[test]
fn a_call_stack_is_given_once_and_then_named_by_its_number() {
    let trace = read(
        "Action,Pointer,Size,CallStack,Frames\nallocate failure,0,9,7,\"'=f (a,b.py:1)\\x0amain\"\n\
         allocate,a,1,7,\nallocate,b,1,8,\nallocate,c,1,,\nallocate,d,1,7,main\nallocate,e,1,7,\n",
    );
    let frames = |block: &Block| {
        trace.stacks[block.stack as usize].iter().map(|&frame| &*trace.frames[frame as usize])
    };
    let stacks: Vec<_> =
        trace.blocks.iter().map(|block| frames(block).collect::<Vec<_>>().join("|")).collect();
    assert_eq!(stacks, ["=f (a,b.py:1)|main", "call stack 8", "", "main", "main"]);
}

#[test]
fn a_trace_sets_the_policy_and_nothing_else() {
    let trace =
        read("Action,Pointer,Size,Options\nfree,0,0,\"dump=x,limit=1,of_later_version=1,free_waits=true\"\n");
    assert_eq!(trace.policy, "free_waits=true");
}

#[test]
fn time_passes_midnight_and_never_goes_back() {
    let times = ["23:59:59.5", "23:59:59.4", "00:00:01.000002"];
    let rows: String = times.iter().map(|time| format!("1,{time},free,0,0,0\n")).collect();
    let elapsed: Vec<_> =
        read(format!("{HEADER}{rows}")).calls.iter().map(|call| call.microseconds).collect();
    assert_eq!(elapsed, [0, 0, 1_500_002]);
}

#[test]
fn a_trace_cut_anywhere_still_opens() {
    let whole = calls(&read(PLAIN));
    for end in HEADER.len()..PLAIN.len() {
        let (sizes, complete_rows) = (calls(&read(&PLAIN[..end])), PLAIN[..end].matches('\n').count() - 1);
        assert!(sizes.len() >= complete_rows && sizes.iter().zip(&whole).all(|(a, b)| a.0 == b.0), "{end}");
    }
}

#[test]
fn random_damage_is_refused_or_gives_a_consistent_trace() {
    let pieces: Vec<_> = "\"|,|;|\n|\r|\0|é|.|000|e9|-|free|0x| |\u{feff}|:|9999999999".split('|').collect();
    let mut random = fastrand::Rng::with_seed(2);
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut bytes = [PLAIN, &PLAIN[HEADER.len()..]].concat().into_bytes();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..bytes.len() - 4);
            let noise = [random.u8(..)];
            let piece = if random.u8(..4) == 0 { &noise } else { random.choice(&pieces).unwrap().as_bytes() };
            bytes.splice(start..start + random.usize(..4), piece.iter().copied());
        }
        let Ok(trace) = Trace::read(&bytes[..], None) else { continue };
        assert_consistent(&trace);
        accepted += 1;
    }
    assert!((100..2900).contains(&accepted), "{accepted} were accepted");
}

fn assert_consistent(trace: &Trace) {
    let mut is_live = vec![false; trace.blocks.len()];
    for call in trace.calls.iter().filter(|call| trace.block_of(call).pointer != 0) {
        assert_eq!(std::mem::replace(&mut is_live[call.block as usize], !call.is_free), call.is_free);
    }
    assert!(trace.blocks.iter().all(|block| (block.stack as usize) < trace.stacks.len()));
    assert!(trace.stacks.iter().flatten().all(|&frame| (frame as usize) < trace.frames.len()));
}

/// `FUZZ_ROUNDS` makes the run longer.
#[test]
fn random_damage_to_the_other_formats_is_refused_or_gives_a_consistent_trace() {
    let pickle = include_bytes!("../../tests/fixtures/torch-snapshot.pickle").to_vec();
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(&pickle[..], Default::default()).read_to_end(&mut packed).unwrap();
    let rounds = std::env::var("FUZZ_ROUNDS").map_or(3000, |rounds| rounds.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(3);
    for whole in [pickle, packed, include_bytes!("../../../tests/inspect/snapshot-1.json").to_vec()] {
        assert!(!read(&whole).calls.is_empty());
        let mut refused = 0;
        for _ in 0..rounds {
            let mut bytes = whole.clone();
            for _ in 0..random.usize(1..4) {
                let (start, from) = (random.usize(..bytes.len() - 16), random.usize(..whole.len() - 16));
                let piece =
                    if random.bool() { &[random.u8(..)] } else { &whole[from..from + random.usize(..16)] };
                let replaced = if random.bool() { piece.len() } else { random.usize(..16) };
                bytes.splice(start..start + replaced, piece.iter().copied());
            }
            Trace::read(&bytes[..], None).map_or_else(|_| refused += 1, |trace| assert_consistent(&trace));
        }
        assert!((rounds / 2..rounds).contains(&refused), "{refused} were refused");
    }
}
