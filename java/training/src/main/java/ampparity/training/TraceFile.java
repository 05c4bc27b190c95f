package ampparity.training;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.OutputStreamWriter;
import java.io.Writer;
import java.nio.ByteBuffer;
import java.nio.channels.Channels;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;

/**
 * The file of a trace: a new one, or the one that a resumed run goes on with.
 * python_ref/_files/trace.py has the same rules.
 */
final class TraceFile {
  private static final Gson GSON = new Gson();

  /** What a line says of the run: its step, and the digests of the weights if it has them. */
  private record Mark(long step, Map<String, String> digests) {
    static Mark of(String text) {
      JsonObject line = SafetensorsReader.STRICT.fromJson(text, JsonObject.class);
      Map<String, String> digests = new HashMap<>();
      if (line.get("parameters") instanceof JsonObject parameters) {
        parameters
            .asMap()
            .forEach(
                (name, t) -> digests.put(name, t.getAsJsonObject().get("digest").getAsString()));
      }
      return new Mark(line.get("step").getAsLong(), digests);
    }
  }

  private TraceFile() {}

  static String textOf(Map<String, Object> line) {
    return GSON.toJson(line) + "\n";
  }

  /** The lines of an earlier trace stay, up to the step at which this run starts. */
  static Writer open(Path file, String header, String start) throws IOException {
    Output output = new Output(file, FileKind.TRACE);
    Mark mark = Mark.of(start);
    return writerOn(
        output.begin(
            draft -> {
              Writer out = writerOn(draft);
              out.write(header);
              boolean isContinued = mark.step() > 0 && output.holdsEarlierOutput();
              if (!(isContinued && copySteps(file, out, mark))) {
                out.write(start);
              }
              out.flush();
            }));
  }

  /**
   * Returns whether they reach the start. Later steps go, since the run takes them again. So does
   * the repeated last step of a sampled trace, which leaves the trace of a run that never stopped.
   */
  private static boolean copySteps(Path file, Writer out, Mark start) throws IOException {
    long last = -1;
    boolean isCutShort = !endsWithANewline(file); // as a killed run leaves it
    try (BufferedReader lines =
        new BufferedReader(
            new InputStreamReader(Files.newInputStream(file), StandardCharsets.UTF_8))) {
      lines.readLine(); // the header
      String next = lines.readLine();
      for (long number = 2; next != null; number++) {
        String text = next;
        next = lines.readLine();
        if (text.isBlank() || (next == null && isCutShort)) {
          continue;
        }
        Mark line = markOf(file, number, text);
        if (line.step() > start.step()) {
          break;
        }
        if (line.step() == start.step() && !line.digests().isEmpty() && !line.equals(start)) {
          throw new CheckpointException(
              file,
              "has other weights at step "
                  + start.step()
                  + " than the model has now, so it is another run's trace. Load the checkpoint"
                  + " first, or choose another path.");
        }
        if (line.step() > last) {
          out.write(text + "\n");
        }
        last = line.step();
      }
    }
    return last == start.step();
  }

  private static Mark markOf(Path file, long number, String text) throws CheckpointException {
    try {
      return Mark.of(text);
    } catch (RuntimeException malformed) {
      throw new CheckpointException(
          file, "is damaged in line " + number + ", and cannot be continued. Choose another path.");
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
