package ampparity.training;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.channels.FileChannel;
import java.nio.file.DirectoryStream;
import java.nio.file.FileSystemException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.util.Comparator;
import java.util.concurrent.atomic.AtomicLong;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import java.util.stream.Stream;

/**
 * This is the one way to write a file: atomically, and only over our own earlier output of the same
 * kind. python_ref/_files/output.py has the same rules.
 */
record Output(Path path, FileKind kind) {
  private static final int MOST_LINKS = 40;
  // Two threads may write to one path, and each needs a draft of its own.
  private static final AtomicLong DRAFTS = new AtomicLong();

  interface Content {
    void writeTo(FileChannel draft) throws IOException;
  }

  /** Throws what a write would, so that a refusal can come before the work. */
  void requireWritable() throws CheckpointException {
    try {
      if (!isStream()) {
        Files.delete(Files.createFile(draftBeside(replaceableTarget())));
      }
    } catch (IOException e) {
      throw failure(e);
    }
  }

  /** Whatever happens, the path then has the old file or the new one. */
  void write(Content content) throws IOException {
    begin(content).close();
  }

  /** Writes in the same way, and leaves the new file open for more. */
  FileChannel begin(Content content) throws CheckpointException {
    try {
      if (isStream()) {
        return filled(FileChannel.open(path, StandardOpenOption.WRITE), content);
      }
      Path target = replaceableTarget();
      Path draft = draftBeside(target);
      try {
        return filled(
            FileChannel.open(draft, StandardOpenOption.CREATE_NEW, StandardOpenOption.WRITE),
            out -> {
              keepPermissions(target, draft);
              content.writeTo(out);
              out.force(true);
              Files.move(draft, target, StandardCopyOption.ATOMIC_MOVE);
            });
      } finally {
        Files.deleteIfExists(draft);
      }
    } catch (IOException e) {
      throw failure(e);
    }
  }

  boolean holdsEarlierOutput() throws IOException {
    return Files.isRegularFile(path) && kind.recognises(path);
  }

  /** A pipe or a device has nothing to lose, and cannot be replaced. */
  private boolean isStream() {
    return Files.exists(path) && !Files.isRegularFile(path) && !Files.isDirectory(path);
  }

  private Path replaceableTarget() throws IOException {
    if (Files.isDirectory(path)) {
      throw new CheckpointException(path, "is a folder, and cannot be written. Name a file.");
    }
    Path target = behindLinks(path);
    if (!Files.isDirectory(target.getParent())) { // which may be a link to one
      Files.createDirectories(target.getParent());
    }
    if (Files.exists(target)) {
      if (Files.size(target) > 0 && !holdsEarlierOutput()) {
        throw new CheckpointException(
            path,
            "is not %s that amp-parity wrote, and would be lost. Choose another path, or delete it first."
                .formatted(kind.description));
      }
      if (!Files.isWritable(target)) {
        throw new CheckpointException(path, "is read-only. Choose another path.");
      }
    }
    return target;
  }

  private CheckpointException failure(IOException cause) {
    if (cause instanceof CheckpointException refusal) {
      return refusal;
    }
    return new CheckpointException(
        path,
        "cannot be written (" + cause + "), and is as it was. Make room, or choose another path.");
  }

  private static FileChannel filled(FileChannel out, Content content) throws IOException {
    try {
      content.writeTo(out);
      return out;
    } catch (IOException | RuntimeException | Error e) {
      out.close();
      throw e;
    }
  }

  /** Follows links, so that a link stays a link, also one to a file that is not there yet. */
  private static Path behindLinks(Path file) throws IOException {
    Path target = file.toAbsolutePath();
    for (int links = 0; Files.isSymbolicLink(target); links++) {
      if (links == MOST_LINKS) {
        throw new FileSystemException(file.toString(), null, "Too many levels of links");
      }
      target = target.resolveSibling(Files.readSymbolicLink(target));
    }
    return target;
  }

  private static Path draftBeside(Path target) throws IOException {
    removeAbandoned(target);
    String writer = ProcessHandle.current().pid() + "." + DRAFTS.incrementAndGet();
    Path draft = target.resolveSibling(target.getFileName() + "." + writer + ".partial");
    removeTree(draft); // in a container, a killed process may have had our number
    return draft;
  }

  private static void keepPermissions(Path old, Path fresh) throws IOException {
    if (Files.isRegularFile(old)
        && old.getFileSystem().supportedFileAttributeViews().contains("posix")) {
      Files.setPosixFilePermissions(fresh, Files.getPosixFilePermissions(old));
    }
  }

  /** Removes what a killed process left of its write. */
  private static void removeAbandoned(Path target) throws IOException {
    String name = Pattern.quote(target.getFileName().toString());
    Pattern partial = Pattern.compile(name + "\\.(\\d{1,9})(\\.\\d+)?\\.partial");
    try (DirectoryStream<Path> files = Files.newDirectoryStream(target.getParent())) {
      for (Path other : files) {
        Matcher found = partial.matcher(other.getFileName().toString());
        if (found.matches() && ProcessHandle.of(Long.parseLong(found.group(1))).isEmpty()) {
          removeTree(other);
        }
      }
    }
  }

  /** Python's draft is a folder. Links are not followed. */
  private static void removeTree(Path root) {
    try (Stream<Path> tree = Files.walk(root)) {
      tree.sorted(Comparator.reverseOrder()).forEach(file -> file.toFile().delete());
    } catch (IOException | UncheckedIOException gone) {
      // It is not there, or another writer is removing it too.
    }
  }
}
