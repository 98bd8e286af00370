use std::fs::read_to_string;

use super::*;

const CALL: TracedCall = TracedCall {
    action: Action::Allocate,
    address: Address(0x7f00_0000_0200),
    size: 1000,
    stream: Stream(0),
    location: Location::Device,
    alignment: 0,
    tag: None,
    call_stack: None,
};

/// The rows from their Action on.
fn rows(path: &Path) -> Vec<String> {
    let text = read_to_string(path).unwrap();
    assert!(text.starts_with(rows::HEADER) && text.ends_with('\n'));
    text.lines().skip(1).map(|row| row.splitn(3, ',').last().unwrap().into()).collect()
}

#[test]
fn rows_keep_their_stored_form() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let writer = TraceWriter::open(file.path()).unwrap();
    writer.announce(&Options { free_waits: true, ..Options::default() });
    let tag = Some(u64::from_le_bytes(*b"ITSITER0"));
    writer.record(TracedCall { location: Location::Host, alignment: 4096, tag, ..CALL }, "=a,\"b\"\n");
    writer.record(TracedCall { action: Action::Free, stream: Stream::NONE, ..CALL }, "0x40+0x0");
    writer.record(TracedCall { action: Action::Failure, address: Address::NULL, ..CALL }, "big");
    writer.flush();
    let expected = [
        r#"allocate,0x7f0000000200,1000,0x0,pinned,4096,ITSITER0,"'=a,""b""\x0a",free_waits=true,,,"#,
        "free,0x7f0000000200,1000,0xffffffffffffffff,,,,,,0x40+0x0,,",
        "allocate failure,0x0,1000,0x0,,,,big,,,,",
    ];
    assert_eq!(rows(file.path()), expected);
    let text = read_to_string(file.path()).unwrap();
    let (thread, time) = text.lines().nth(1).unwrap().split_once(',').unwrap();
    assert_eq!(thread, thread_id().to_string());
    assert_eq!(time[..16].replace(|c: char| c.is_ascii_digit(), "0"), "00:00:00.000000,");
}

#[test]
fn rows_reach_the_file_while_the_program_is_idle() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let writer = TraceWriter::open(file.path()).unwrap();
    writer.record(CALL, "last words");
    let arrived = (0..2000).any(|_| {
        std::thread::sleep(Duration::from_millis(5));
        read_to_string(file.path()).unwrap().contains("last words")
    });
    assert!(arrived);
}

#[test]
fn threads_lose_no_row_and_the_queue_stays_bounded() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let writer = TraceWriter::open(file.path()).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..MOST_ROWS {
                    writer.record(CALL, "x");
                    assert!(writer.shared.lock().batch.len() <= MOST_ROWS);
                }
            });
        }
    });
    drop(writer);
    assert_eq!(rows(file.path()).len(), 4 * MOST_ROWS);
}

#[test]
fn pools_of_one_process_share_and_continue_a_trace_but_replace_an_old_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), "an earlier run\n").unwrap();
    let both = [(); 2].map(|()| TraceWriter::open(file.path()).unwrap());
    both.into_iter().for_each(|writer| writer.record(CALL, ""));
    TraceWriter::open(file.path()).unwrap().record(CALL, "");
    assert_eq!(rows(file.path()).len(), 3);
}

#[test]
fn a_trace_that_another_process_is_writing_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.csv");
    std::fs::write(&path, "theirs").unwrap();
    let theirs = std::fs::File::open(&path).unwrap();
    theirs.lock().unwrap();
    TraceWriter::open(&path).unwrap().record(CALL, "");
    assert_eq!(read_to_string(&path).unwrap(), "theirs");
    assert_eq!(rows(&folder.path().join(format!("t.{}.csv", std::process::id()))).len(), 1);
}

#[test]
fn a_full_disk_stops_the_trace_and_no_caller() {
    let writer = TraceWriter::open(Path::new("/dev/full")).unwrap();
    (0..3 * MOST_ROWS).for_each(|_| writer.record(CALL, ""));
    writer.flush();
    let queue = writer.shared.lock();
    assert!(queue.is_closed && queue.batch.len() == 0);
}

#[test]
fn a_path_that_cannot_be_written_is_a_bad_option() {
    let error = TraceWriter::open(Path::new("/dev/null/t.csv")).err().unwrap();
    assert_eq!(error.status(), Status::InvalidOption);
    assert!(error.message().contains("/dev/null/t.csv"));
}
