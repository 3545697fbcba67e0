//! The command, run as a user runs it.

mod align;
mod ctc;

use serde_json::Value;
use std::process::Command;

/// What the command prints: its report, or else its error.
fn losshead(arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(env!("CARGO_BIN_EXE_losshead")).args(arguments).output().unwrap();
    assert!(matches!(output.status.code(), Some(0..=2)), "{output:?}");
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn json(arguments: &[&str]) -> Value {
    serde_json::from_str(&losshead(&[arguments, &["--json"]].concat()).unwrap()).unwrap()
}

#[track_caller]
fn assert_fails(arguments: &[&str], cause: &str) {
    let message = losshead(arguments).unwrap_err();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn info_lists_each_part_or_says_what_to_install() {
    let report = losshead(&["info"]).unwrap();
    let line = |name| report.lines().find(|line| line.starts_with(name)).unwrap();
    assert!(line("cpu").contains("baseline"), "{report}");
    for (name, version) in
        [("driver", "version 1"), ("nvrtc", "version 1"), ("cublaslt", "version 1"), ("cudnn", "version 9")]
    {
        let library = line(name);
        assert!(library.contains("missing: ") || library.contains(version), "{report}");
    }
}

#[test]
fn bench_reports_each_workload_beside_its_floor() {
    let arguments = [
        "bench",
        "--device",
        "cpu",
        "--ctc",
        "30,2,9,4",
        "--ctc",
        "5,1,3,0",
        "--margin",
        "3,40,5",
        "--ragged",
        "--dtype",
        "bf16",
        "--matmul",
        "3,5,7",
        "--fp8",
        "--quantize",
        "2,9",
        "--cross-entropy=4,9",
        "--align=9,2,5,3",
        "--linear-ctc=6,2,3,9,1",
        "--linear-cross-entropy=4,3,9",
    ];
    let report = json(&arguments);
    let rows = report["rows"].as_array().unwrap();
    let workloads: Vec<_> = rows.iter().map(|row| row["workload"].as_str().unwrap()).collect();
    assert_eq!(
        workloads,
        [
            "ctc T=30 B=2 C=9 L=4 bf16",
            "ctc T=5 B=1 C=3 L=0 bf16",
            "margin N=3 C=40 P=5 bf16",
            "cross-entropy N=4 C=9 bf16",
            "linear-ctc T=6 B=2 H=3 C=9 L=1 bf16",
            "linear-cross-entropy N=4 H=3 C=9 bf16",
            "align T=9 B=2 C=5 L=3 bf16",
            "matmul M=3 N=5 K=7 f8e4m3",
            "quantize M=2 K=9 bf16"
        ]
    );
    assert!(rows.iter().all(|row| ["time", "easy", "floor"].iter().all(|name| row[name].as_f64() > Some(0.0))));
    assert!(losshead(&arguments).unwrap().contains(workloads[1]));
}

#[test]
fn bench_refuses_bad_sizes() {
    assert_fails(&["bench", "--ctc", "30,2,9"], "expected four sizes");
    assert_fails(&["bench", "--matmul", "3,0,5"], "expected three sizes");
    assert_fails(&["bench", "--margin", "3,4,5"], "no more labels than classes");
    assert_fails(&["bench", "--device", "cpu", "--ctc", "99999999,1,9,1"], "`frames`: got 99999999");
}

#[test]
fn tune_needs_shapes_and_a_gpu() {
    assert_fails(&["tune", "ctc"], "FRAMES,BATCH,CLASSES,LABELS");
    assert_fails(&["tune", "matmul", "1,2"], "expected three sizes");
    assert_fails(&["tune", "margin", "3,9,2", "--device", "cpu"], "the CPU has one way to do each problem");
}
