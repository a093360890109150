//! Open MPI on guests.

use crate::{lab, output};

#[test]
fn sixteen_ranks_get_the_right_sum() {
    let Some(lab) = lab(&["mpicc.openmpi", "mpirun.openmpi"]) else { return };
    lab.compile("mpicc.openmpi", "live/collectives.c", "collectives");
    let [run] =
        lab.save("traffic = [{ name = 'job', from = 'h0-h15', mpi = ['./collectives'] }]").runs("");
    let printed = output(&run, "job");
    for rank in 0..16 {
        assert!(printed.contains(&format!("rank {rank} of 16 on h{rank}: 0 wrong")), "{printed}");
    }
    assert_eq!(run["traffic"]["job"]["commands"].as_array().unwrap().len(), 1);
}

#[test]
fn a_job_that_fails_says_so_and_each_rank_can_leave_files() {
    let Some(lab) = lab(&["mpirun.openmpi"]) else { return };
    let jobs = "traffic = [{ name = 'bad', from = 'h0-h1', mpi = ['./missing'] },
        { name = 'good', from = ['h1', 'h7'], mpi = 'hostname >$XORFABRIC_OUT/name' }]";
    let [run] = lab.save(jobs).runs("--out results");
    let bad = &run["traffic"]["bad"]["commands"][0];
    assert!(bad["exit_code"] != 0 && bad["stderr"].as_str().unwrap().contains("missing"), "{bad}");
    assert_eq!(
        std::fs::read_to_string(lab.path().join("results/files/good/h7/name")).unwrap(),
        "h7\n"
    );
}
