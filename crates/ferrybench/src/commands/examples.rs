//! The examples at the end of `--help`, for `ferry` itself and for each tool.

pub(super) const FERRY: &str = "Examples:
  # Measure the latency between two GPU buffers, as osu_latency D D does
  ferry latency D D
  # Run everything that this machine supports, and write a report
  ferry suite --out today
  # Show the options and examples of one command
  ferry suite --help";

pub(super) const SUITE: &str = "Examples:
  # Run everything that this machine supports; the report is today/report.html
  ferry suite --out today
  # Accept a node: test every GPU and NIC, and name the part at fault
  ferry suite --whole-node --out today
  # Measure your MPI beside the fastest path, and on more than two ranks its collectives
  mpirun -np 4 ferry suite --out mpi";

pub(super) const VERIFY: &str = r#"Examples:
  # Stress test every transport for 30 seconds
  ferry verify
  # Stress test the pt2pt messages of your MPI
  ferry verify --transport mpi --launch "mpirun -np 2"
  # Stress test its blocking and nonblocking collectives
  mpirun -np 4 ferry verify --benchmark collectives,nonblocking"#;

pub(super) const MATRIX: &str = "Examples:
  # Measure every pair of GPUs on this node
  ferry matrix
  # Measure every pair of 8 nodes, and draw heat maps
  srun -N8 -n8 ferry matrix --html matrix.html";

pub(super) const LIMITS: &str = "Examples:
  # Measure the raw copies of every buffer pair
  ferry limits
  # Save those between device and host, for ferry report to draw
  ferry limits --buffers DH --json raw.json";

pub(super) const TUNE: &str = "Examples:
  # Write a profile for this machine
  ferry tune -o profile.json
  # Use the profile in a benchmark
  ferry bw --profile profile.json D H";

pub(super) const DOCTOR: &str = "Examples:
  # Check this machine
  ferry doctor
  # Check two nodes and the network between them, and save the facts
  srun -N2 -n2 ferry doctor --json facts.json
  # Save one file for a support ticket, with the results of a suite
  ferry doctor --bundle node7.tar.gz today";

pub(super) const CONFORMANCE: &str = "Examples:
  # Test every transport on this node
  ferry conformance
  # Test the paths between two nodes
  srun -N2 -n2 --gpus-per-node 1 ferry conformance
  # Test only GPUDirect RDMA between two GPUs, through one HCA
  ferry conformance --transport gdr --memory device --nic mlx5_0";

pub(super) const EXPLAIN: &str = "Examples:
  # Look for anomalies in an OSU log
  ferry explain osu_bw.log
  # Look for anomalies in every curve of a suite
  ferry explain today";

pub(super) const COMPARE: &str = "Examples:
  # Compare two suites; the exit code is 1 if a result has regressed
  ferry compare before after
  # Compare two OSU logs, and write JUnit XML for CI
  ferry compare old.log new.log -o comparison.xml
  # Check a suite against pass criteria
  ferry compare --expect criteria.txt today";

pub(super) const BASELINE: &str = "Examples:
  # Write pass criteria from the results of two good nodes
  ferry baseline node1 node2 -o criteria.txt
  # Check another node against them
  ferry suite --out node3 --expect criteria.txt";

pub(super) const TREND: &str = "Examples:
  # Find the steps in an archive of nightly runs; the exit code is 1 if a regression still stands
  ferry trend nights
  # Also write a page with each series over time
  ferry trend nights -o trend.html";

pub(super) const FLEET: &str = "Examples:
  # Name the slow hosts among the results of many; the exit code is 1 if there are any
  ferry fleet nodes -o fleet.html
  # Print only their names, for scontrol or pdsh
  ferry fleet nodes --hosts";

pub(super) const REPORT: &str = r#"Examples:
  # Write a page that compares two suites
  ferry report after --baseline before -o report.html
  # Draw one chart
  ferry report today --chart "bw H H" -o bw.svg"#;

pub(super) const CONVERT: &str = "Examples:
  # Convert an OSU log to CSV
  ferry convert osu_bw.log > bw.csv
  # Convert a log that does not say which buffers it used
  ferry convert --buffers DD osu_bw.log
  # Export a suite to the directory of node_exporter's textfile collector
  ferry convert today -o /var/lib/prometheus/node-exporter/ferry.prom";

pub(super) const LINKS: &str = "Examples:
  # Create the links, and use them in this shell
  ferry links ~/ferry-osu && export PATH=~/ferry-osu:$PATH
  # Run an existing command line unchanged
  mpirun -np 2 osu_bw D D";

pub(super) const GENERATE: &str = "Examples:
  # Install the man pages and completions for your account
  ferry generate --out ~/.local/share
  # Write them into a package directory
  ferry generate --out package/usr/share";
