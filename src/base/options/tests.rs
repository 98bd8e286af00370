use super::*;
use crate::base::{GIB, KIB, MIB};

fn refusal(text: &str) -> String {
    let error = Options::parse(text).expect_err(text);
    assert_eq!(error.status(), Status::InvalidOption);
    error.message().into()
}

#[test]
fn sizes_read_as_people_type_them() {
    for (text, bytes) in [
        ("8GiB", 8 * GIB),
        ("8 gb", 8 * GIB),
        ("8Gi", 8 * GIB),
        ("1.5G", 3 * GIB / 2),
        (".5m", MIB / 2),
        ("4k", 4 * KIB),
        ("4096", 4096),
        ("12 bytes", 12),
        ("1_000", 1000),
        ("2.5e9", 2_500_000_000),
        ("1E", 1 << 60),
        ("18446744073709551615", usize::MAX),
        ("80%", 800),
        ("0.5 %", 5),
    ] {
        assert_eq!(text.parse::<Size>().map(|size| size.of(1000)), Ok(bytes), "{text}");
    }
    assert_eq!("100%".parse::<Size>().unwrap().of(usize::MAX), usize::MAX);
}

#[test]
fn nonsense_and_overflow_are_refused_with_the_cause() {
    for (text, cause) in [
        ("limit=", "not a size"),
        ("limit=-1", "not a size"),
        ("limit=nan", "not a size"),
        ("limit=8 GiBs", "not a size"),
        ("limit=1.2.3G", "not a size"),
        ("limit=0.8", "needs a unit"),
        ("limit=16EiB", "too large"),
        ("limit=18446744073709551616", "too large"),
        ("limit=1e200", "too large"),
        ("limit=101%", "at most 100%"),
        ("limit=1,5G", "unknown option \"5G\""),
        ("limit", "limit=SIZE"),
        ("limit=\"8G", "not closed"),
        ("backend=metal", "cuda, hip, host"),
        ("device=-1", "numbered from 0"),
        ("peers=1+x", "not a device"),
        ("max_arenas=1", "from 2 to 1280"),
        ("free_waits=maybe", "true or false"),
    ] {
        assert!(refusal(text).contains(cause), "{text}: {}", refusal(text));
    }
}

#[test]
fn an_unknown_key_names_the_nearest() {
    for (typed, meant) in [("limt", "limit"), ("bakcend", "backend"), ("maxidle", "max_idle")] {
        assert!(refusal(&format!("{typed}=1")).contains(&format!("nearest is \"{meant}\"")));
    }
}

#[test]
fn keys_ignore_case_dashes_and_spaces() {
    let options = Options::parse(" Backend = HOST ,, max-idle='1 M'\r\nfree_waits,peers=3+1+3,").unwrap();
    assert_eq!(options.to_string(), "backend=host,max_idle=1MiB,free_waits=true,peers=1+3");
}

#[test]
fn explicit_options_override_the_variable() {
    let options = Options::layer("limit=1G,device=2,reserve=1M", "limit=2G,device=default").unwrap();
    assert_eq!(options.to_string(), "limit=2GiB,reserve=1MiB");
}

#[test]
fn an_error_names_its_source() {
    assert!(Options::layer("limit=x", "").unwrap_err().message().starts_with("GPUARENA_OPTIONS: limit="));
    assert!(Options::layer("", "limit=x").unwrap_err().message().starts_with("options: limit="));
}

#[test]
fn random_text_is_refused_or_survives_a_round_trip() {
    let pieces: Vec<_> =
        "0|1|7|99999999999|.|e|G|iB|%|+|,|\"|'| |é|=|-|true|host|default".split('|').collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..50_000 {
        let mut text = format!("{}=", random.choice(OPTIONS).unwrap().key);
        (0..random.usize(1..6)).for_each(|_| text.push_str(random.choice(&pieces).unwrap()));
        if let Ok(options) = Options::parse(&text) {
            assert_eq!(Options::parse(&options.to_string()).unwrap(), options, "{text}");
            accepted += 1;
        }
    }
    assert!(accepted > 1000, "only {accepted} texts were valid");
}

#[test]
fn a_damaged_list_is_refused_or_survives_a_round_trip() {
    let valid = r#"limit=1.5GiB, headroom=2%,peers=1+2,trace="a, b.csv",fallback,pages=slabs,max_arenas=16"#;
    let intact = Options::parse(valid).unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let (mut changed, mut refused) = (0, 0);
    for _ in 0..20_000 {
        let mut bytes = valid.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let [from, to] = [(); 2].map(|()| random.usize(..bytes.len() - 8));
            let piece = match random.bool() {
                true => vec![random.u8(..)],
                false => bytes[from..from + random.usize(..8)].to_vec(),
            };
            bytes.splice(to..to + random.usize(..4), piece);
        }
        let text = String::from_utf8_lossy(&bytes);
        match Options::parse(&text) {
            Ok(options) => {
                assert_eq!(Options::parse(&options.to_string()).ok().as_ref(), Some(&options), "{text:?}");
                changed += usize::from(options != intact);
            }
            Err(error) => {
                assert_eq!(error.status(), Status::InvalidOption, "{text:?}");
                refused += 1;
            }
        }
    }
    assert!(changed > 200 && refused > 200, "{changed} were changed, and {refused} refused");
}

#[test]
fn the_docs_list_every_option() {
    const HEADER: &str = "| option | value | default | meaning |\n|---|---|---|---|\n";
    let line = |row: &OptionRow| {
        let value = row.placeholder.replace('|', ", ");
        format!("| `{}` | {value} | {} | {} |\n", row.key, row.default, row.help)
    };
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/options.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once(HEADER).unwrap();
    let after = &rest[rest.find("\n#").unwrap()..];
    let wanted = format!("{before}{HEADER}{}{after}", OPTIONS.iter().map(line).collect::<String>());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, wanted).unwrap();
    }
    assert!(page == wanted, "docs/options.md is stale: run UPDATE_DOCS=1 cargo test --lib options");
}
