package ampparity.training;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.LineNumberReader;
import java.io.OutputStreamWriter;
import java.io.Writer;
import java.nio.ByteBuffer;
import java.nio.channels.Channels;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * This is the file of a trace: a new one, or the one that a resumed run goes on with.
 * python_ref/_files/trace.py has the same rules.
 *
 * @param unsampled the line of the step at which the run starts, if that step was not sampled, and
 *     else null. A run that takes no further step must still end its trace in full.
 */
record TraceFile(Writer out, Map<String, Object> unsampled) {
  private static final Gson GSON = new Gson();

  private record Line(JsonObject fields, long step, Map<String, String> digests) {
    static Line of(String text) {
      JsonObject fields = SafetensorsReader.STRICT.fromJson(text, JsonObject.class);
      Map<String, String> digests = new HashMap<>();
      if (fields.get("parameters") instanceof JsonObject parameters) {
        for (String name : parameters.keySet()) {
          digests.put(name, parameters.getAsJsonObject(name).get("digest").getAsString());
        }
      }
      return new Line(fields, Long.parseLong(fields.get("step").toString()), digests);
    }

    boolean isSampled() {
      return !digests.isEmpty();
    }
  }

  static String textOf(Map<String, Object> line) {
    return GSON.toJson(line) + "\n";
  }

  /** The lines of an earlier trace stay, up to the step at which this run starts. */
  static TraceFile open(Path file, String header, String start) throws IOException {
    Output output = new Output(file, FileKind.TRACE);
    Line first = Line.of(start);
    List<Line> reached = new ArrayList<>();
    FileChannel channel =
        output.begin(
            draft -> {
              Writer out = writerOn(draft);
              out.write(header);
              if (first.step() > 0 && output.holdsEarlierOutput()) {
                reached.addAll(copySteps(file, out, first.step()));
                requireOneRun(file, reached, first);
              }
              if (reached.isEmpty()) {
                out.write(start);
              }
              out.flush();
            });
    if (reached.isEmpty() || reached.get(0).isSampled()) {
      return new TraceFile(writerOn(channel), null);
    }
    Line last = reached.get(reached.size() - 1);
    return new TraceFile(writerOn(channel), new LinkedHashMap<>(last.fields().asMap()));
  }

  /**
   * Returns the lines of the step at which this run starts. Later steps go, since the run takes
   * them again. So does the repeated last step of a sampled trace, which leaves the trace of a run
   * that never stopped.
   */
  private static List<Line> copySteps(Path file, Writer out, long start) throws IOException {
    List<Line> reached = new ArrayList<>();
    try (LineNumberReader lines =
        new LineNumberReader(
            new InputStreamReader(Files.newInputStream(file), StandardCharsets.UTF_8))) {
      lines.readLine(); // the header
      long last = -1;
      for (String text = lines.readLine(); text != null; text = lines.readLine()) {
        if (text.isBlank()) {
          continue;
        }
        Line line = parsed(file, lines, text);
        if (line == null || line.step() > start) {
          break;
        }
        if (line.step() == start) {
          reached.add(line);
        }
        if (line.step() > last) {
          out.write(text.stripTrailing() + "\n");
        }
        last = line.step();
      }
    }
    return reached;
  }

  /** Returns null for the half line that ends the trace of a killed run. */
  private static Line parsed(Path file, LineNumberReader lines, String text) throws IOException {
    try {
      return Line.of(text);
    } catch (RuntimeException malformed) {
      int number = lines.getLineNumber();
      if (lines.readLine() == null && !endsWithANewline(file)) {
        return null;
      }
      throw new CheckpointException(
          file, "is damaged in line " + number + ", and cannot be continued. Choose another path.");
    }
  }

  private static void requireOneRun(Path file, List<Line> reached, Line start)
      throws CheckpointException {
    if (reached.stream()
        .anyMatch(line -> line.isSampled() && !line.digests().equals(start.digests()))) {
      throw new CheckpointException(
          file,
          "has other weights at step "
              + start.step()
              + " than the model has now, so it is another run's trace. Load the checkpoint"
              + " first, or choose another path.");
    }
  }

  private static boolean endsWithANewline(Path file) throws IOException {
    try (FileChannel in = FileChannel.open(file)) {
      ByteBuffer last = ByteBuffer.allocate(1);
      in.read(last, in.size() - 1);
      return last.get(0) == '\n';
    }
  }

  private static Writer writerOn(FileChannel channel) {
    return new OutputStreamWriter(Channels.newOutputStream(channel), StandardCharsets.UTF_8);
  }
}
