package torchdump

// key is a key of one of a dump's dicts, or of a file that is mistaken for a dump.
type key int

const (
	keyVersion key = iota
	keyConfig
	keyStatus
	keyEntries
	keyDescription
	keyRanks
	keyLastEnqueued
	keyLastCompleted
	keyRecordID
	keyGroupID
	keyGroup
	keyCollectiveSequence
	keyTransferSequence
	keyOldSequence
	keyTitle
	keyCreated
	keyCompleted
	keyStarted
	keyTimeout
	keyInputSizes
	keyInputTypes
	keyOutputSizes
	keyOutputTypes
	keyState
	keyRetired
	keyFrames
	keyName
	keyFilename
	keyLine
	keySegments
	keyDeviceTraces
	keyBlocks
	keyTraceEvents
	keyOwnFormat
	keyCount
)

var keyNames = [keyCount]string{
	keyVersion:            "version",
	keyConfig:             "pg_config",
	keyStatus:             "pg_status",
	keyEntries:            "entries",
	keyDescription:        "desc",
	keyRanks:              "ranks",
	keyLastEnqueued:       "last_enqueued_collective",
	keyLastCompleted:      "last_completed_collective",
	keyRecordID:           "record_id",
	keyGroupID:            "pg_id",
	keyGroup:              "process_group",
	keyCollectiveSequence: "collective_seq_id",
	keyTransferSequence:   "p2p_seq_id",
	keyOldSequence:        "seq_id",
	keyTitle:              "profiling_name",
	keyCreated:            "time_created_ns",
	keyCompleted:          "time_discovered_completed_ns",
	keyStarted:            "time_discovered_started_ns",
	keyTimeout:            "timeout_ms",
	keyInputSizes:         "input_sizes",
	keyInputTypes:         "input_dtypes",
	keyOutputSizes:        "output_sizes",
	keyOutputTypes:        "output_dtypes",
	keyState:              "state",
	keyRetired:            "retired",
	keyFrames:             "frames",
	keyName:               "name",
	keyFilename:           "filename",
	keyLine:               "line",
	keySegments:           "segments",
	keyDeviceTraces:       "device_traces",
	keyBlocks:             "blocks",
	keyTraceEvents:        "traceEvents",
	keyOwnFormat:          "segalloc_flight",
}

func (k key) String() string { return keyNames[k] }
