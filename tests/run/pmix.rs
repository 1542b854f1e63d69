//! The PMIx port, with a shell script for a client.

use crate::common::Sandbox;
use crate::common::user::make_privileged;

const CONNECT: &str = "exec 3<>/dev/tcp/127.0.0.1/${PMIX_SERVER_URI4##*:}";
/// A header with the length, the security module, an empty credential, and the rank's name.
const GREET: &str = r#"printf -v length '\\x%02x' $((${#PMIX_NAMESPACE} + 17))
    printf "\0\0\0\0\0\0\0\0$length\0\0\0\0\0\0\0native\0\0\0\0\0\0%s\0\0\0\0\0" $PMIX_NAMESPACE >&3"#;

#[test]
fn a_rank_without_a_library_is_failed_before_it_can_run_alone() {
    let script = format!("{CONNECT}; {GREET}; read -r <&3; echo alone");
    let sandbox = Sandbox::new();
    sandbox.write("empty.so", "");
    for (options, reason) in [("", "no libpmix.so is among"), ("--pmix-library empty.so", "short")]
    {
        let outcome = sandbox.run_script(options, &script).expect(1);
        assert_eq!(outcome.says(reason).says("with --pmix-library").stdout, "");
    }
}

#[test]
fn a_stray_connection_changes_nothing() {
    for visit in [
        "printf 'GET / HTTP/1.1\\r\\n\\r\\n' >&3".into(),
        format!("PMIX_NAMESPACE=another@0; {GREET}"),
    ] {
        let script = format!("{CONNECT} 4<&3; {CONNECT}; {visit}; cat <&3 2>&-; echo closed");
        let outcome = Sandbox::new().run_script("", &script).expect(0);
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("closed\n", ""));
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_cannot_speak_for_a_rank() {
    let sandbox = Sandbox::new();
    let job =
        sandbox.start_script("", "declare -p ${!PMIX_*}; until [ -e done ]; do sleep 0.02; done");
    let variables = job.wait_for_output("PMIX_SERVER_URI41", 1);
    let script = format!("{variables} trap '' PIPE; {CONNECT} || exit; {GREET}; cat <&3; true");
    let mut stranger = sandbox.command("setpriv");
    make_privileged(&mut stranger);
    sandbox.spawn(stranger.args(["--reuid", "65534", "bash", "-c", &script])).wait().expect(0);
    sandbox.touch("done");
    assert_eq!(job.finish().expect(0).stderr, "");
}

#[test]
fn scripts_find_their_place_under_the_names_of_open_mpi() {
    let script = "for name in RANK SIZE LOCAL_RANK LOCAL_SIZE; do printenv OMPI_COMM_WORLD_$name; done | xargs";
    let outcome = Sandbox::new().run_script("--launcher local --hosts a:1,b:2", script).expect(0);
    assert_eq!(outcome.sorted_lines(), ["0 3 0 1", "1 3 0 2", "2 3 1 2"]);
}

#[test]
fn a_job_within_a_job_inherits_the_choices_of_the_user_but_no_defaults() {
    let show = "printenv MPIR_CVAR_ENABLE_FT OMPI_MCA_mpi_ft_enable MPIR_CVAR_PMI_VERSION";
    let script = format!("{show}; OMPI_MCA_mpi_ft_enable=yes $STANCHION run sh -c '{show}; true'");
    let outcome = Sandbox::new().run_script("--on-failure continue", &script).expect(0);
    assert_eq!(outcome.stdout, "1\n1\n1\nyes\n1\n");
}

#[test]
fn survivors_look_for_news_each_millisecond_unless_the_user_has_chosen() {
    let script = "printenv OMPI_MCA_mpi_event_tick_rate || echo unset";
    for (options, interval) in [
        ("", "unset\n"),
        ("--on-failure continue", "1000\n"),
        ("--on-failure continue --env OMPI_MCA_mpi_event_tick_rate=50", "50\n"),
    ] {
        assert_eq!(Sandbox::new().run_script(options, script).expect(0).stdout, interval);
    }
}
