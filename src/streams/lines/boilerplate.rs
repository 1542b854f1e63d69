//! The fixed text and the backtraces that libraries print after a program's own error.

/// A part of a block's first line, and of its last.
const BLOCKS: [(&str, &str); 5] = [
    ("MPI_ABORT was invoked on rank", "exactly when Open MPI kills them"),
    ("*** Process received signal ***", "*** End of error message ***"),
    ("*** MPI_ERRORS_ARE_FATAL", "your MPI job"),
    // UCX
    ("==== backtrace", "================="),
    // GROMACS
    ("For more information and tips for troubleshooting", "website at"),
];

const LINES: [&str; 8] = [
    "application called MPI_Abort(",
    "*** reported by process",
    "*** on communicator",
    // gfortran
    "Error termination. Backtrace:",
    "Backtrace for this error:",
    // Intel Fortran
    "Routine            Line        Source",
    "Unknown  Unknown",
    "note: run with `RUST_BACKTRACE=1`",
];

fn is_ruler(line: &str) -> bool {
    line.len() >= 20 && line.bytes().all(|byte| b"-=*% ".contains(&byte))
}

/// Returns true for a frame as gfortran prints it, such as `#3  0x4011d6 in MAIN__`.
fn is_stack_frame(line: &str) -> bool {
    let mut tokens = line.split_whitespace();
    tokens
        .next()
        .and_then(|token| token.strip_prefix('#'))
        .is_some_and(|n| n.parse::<u32>().is_ok())
        && tokens.next().is_some_and(|token| token.starts_with("0x"))
}

/// Returns true for a frame of Java or Node.js, such as `    at main (/app/train.js:3:7)`.
fn is_virtual_machine_frame(line: &str) -> bool {
    let location = line.trim_end_matches(" {").trim_end_matches(')').rsplit_once(':');
    let has_line_number = location.is_some_and(|(_, number)| number.parse::<u32>().is_ok());
    (line.starts_with("\tat ") || line.starts_with("    at "))
        && (has_line_number || line.ends_with(')'))
}

pub fn remove_boilerplate<'a>(lines: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let (mut block_end, mut follows_frame) = (None, false);
    let is_program_output = |line: &&str| {
        let is_frame_location = follows_frame && line.starts_with("\tat ");
        follows_frame = is_stack_frame(line);
        if let Some(end) = block_end {
            block_end = (!line.contains(end)).then_some(end);
            return false;
        }
        block_end = BLOCKS.iter().find(|(start, _)| line.contains(start)).map(|(_, end)| *end);
        block_end.is_none()
            && !(follows_frame || is_frame_location || is_ruler(line))
            && !(is_virtual_machine_frame(line) || line.starts_with("Node.js v"))
            && !LINES.iter().any(|text| line.contains(text))
    };
    lines.filter(is_program_output).collect()
}

#[cfg(test)]
#[test]
fn only_lines_of_the_program_remain() {
    let endings = [
        "--------------------------------------------------------------------------
MPI_ABORT was invoked on rank 0 in communicator MPI_COMM_WORLD
with errorcode 3.
NOTE: invoking MPI_ABORT causes Open MPI to kill all MPI processes.
You may or may not see output from other processes, depending on
exactly when Open MPI kills them.
--------------------------------------------------------------------------",
        "[n1:24074] *** Process received signal ***
[n1:24074] Signal: Aborted (6)
[n1:24074] [ 0] /lib/x86_64-linux-gnu/libc.so.6(+0x3c050)[0x7f21f41e9050]
[n1:24074] *** End of error message ***",
        "==== backtrace (tid:  24003) ====
 0  /lib/x86_64-linux-gnu/libucs.so.0(ucs_handle_error+0x2dc) [0x7f5c526dde9c]
=================================",
        "Abort(3) on node 0 (rank 0 in comm 0): application called MPI_Abort(MPI_COMM_WORLD, 3)",
        "Error termination. Backtrace:\n#0  0x7f2a in ???\n#1  0x4011d6 in solve\n\tat solve.f90:7",
        "    at main (/app/train.js:3:7)\n    at node:internal/main:71:3\nNode.js v26.15.1",
        "\tat Solver.step(Solver.java:12)\n\tat java.base/java.lang.Thread.run(Native Method)",
    ];
    for ending in endings {
        let text = format!("negative volume\n{ending}\nprofile saved");
        assert_eq!(remove_boilerplate(text.lines()), ["negative volume", "profile saved"]);
    }
}
