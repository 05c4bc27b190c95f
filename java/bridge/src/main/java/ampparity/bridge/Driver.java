package ampparity.bridge;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.lang.reflect.Constructor;
import java.util.List;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.global.torch;

/** Speaks the protocol for an {@link AmpPort}. Internal: it is public only for JPype. */
public final class Driver {
  private static final int PROTOCOL = 1;
  private static final int LONGEST_MESSAGE = 300;

  private final AmpPort port;
  private final List<String> offers;
  private final ExecutorService otherThread = Executors.newSingleThreadExecutor();
  private final List<Regions> regions;
  private int thread;
  private boolean switched = true;
  private Tensors tensors;
  private Scaling scaling;

  /** Loads the port by the name of its class. */
  public Driver(String portClass) throws Exception {
    torch.set_num_threads(1);
    if (Tensors.DEVICE.equals("cuda") && !torch.cuda_is_available()) {
      // Where the -gpu natives cannot be loaded, JavaCPP takes the CPU's without a word.
      throw new IllegalStateException(
          "Java finds no GPU. Put CUDA 13, cuDNN 9 and NCCL on LD_LIBRARY_PATH, for the -gpu natives.");
    }
    port = instantiate(portClass);
    offers = Offers.of(port);
    regions = List.of(new Regions(port), new Regions(port));
    reset();
  }

  /** Answers one line of the protocol. */
  public String answer(String line) throws ExecutionException, InterruptedException {
    Request request = Request.parse(line);
    JsonObject answer = new JsonObject();
    answer.add("id", request.json().get("id"));
    switch (request.op()) {
      case "hello" -> greet(answer);
      case "reset" -> {
        reset();
        answer.addProperty("rejected", false);
      }
      default -> {
        if (request.op().equals("switch_thread")) {
          thread = 1 - thread;
          switched = true;
        }
        if (thread == 0) {
          observe(request, answer);
        } else {
          otherThread.submit(() -> observe(request, answer)).get();
        }
      }
    }
    return answer.toString();
  }

  private static AmpPort instantiate(String name) throws ReflectiveOperationException {
    Constructor<? extends AmpPort> constructor;
    try {
      constructor = Class.forName(name).asSubclass(AmpPort.class).getConstructor();
    } catch (ClassNotFoundException e) {
      throw new IllegalArgumentException(
          "There is no class "
              + name
              + ". Give its full name, and its folder or jar in --classpath.");
    } catch (ClassCastException | NoSuchMethodException e) {
      throw new IllegalArgumentException(
          name + " must be public, implement AmpPort, and have a no-argument constructor.");
    }
    return constructor.newInstance();
  }

  private void greet(JsonObject answer) {
    answer.addProperty("protocol", PROTOCOL);
    answer.addProperty("name", port.getClass().getSimpleName());
    JsonArray offered = new JsonArray();
    offers.forEach(offered::add);
    answer.add("offers", offered);
    JsonObject versions = new JsonObject();
    versions.addProperty("libtorch", libtorchVersion());
    versions.addProperty("JDK", System.getProperty("java.version"));
    versions.addProperty("device", Tensors.DEVICE);
    answer.add("versions", versions);
  }

  /** Asked of the library that is loaded, and not of the jar. */
  private static String libtorchVersion() {
    Matcher version =
        Pattern.compile("TORCH_VERSION=([^,]+)").matcher(torch.show_config().getString());
    return version.find() ? version.group(1) : "unknown";
  }

  private void reset() throws ExecutionException, InterruptedException {
    if (switched) {
      otherThread.submit(regions.get(1)::reset).get();
    }
    regions.get(0).reset();
    thread = 0;
    switched = false;
    if (tensors != null) {
      scaling.close();
      tensors.close();
    }
    try (PointerScope scope = new PointerScope()) {
      tensors = new Tensors();
    }
    scaling = new Scaling(port, tensors, offers.contains("state"));
  }

  private void observe(Request request, JsonObject answer) {
    answer.addProperty("rejected", false);
    try {
      apply(request, answer);
    } catch (Exception | AssertionError rejection) {
      answer.addProperty("rejected", true);
      answer.addProperty("message", summary(rejection));
    }
    try (PointerScope scope = new PointerScope()) {
      tensors.describe(answer);
      answer.add("autocast", Regions.readFlags());
      try {
        scaling.describe(answer);
      } catch (RuntimeException | AssertionError trouble) {
        answer.addProperty("message", summary(trouble));
      }
    }
  }

  /** Scalers and regions are made outside any scope, as in a program that has one for each step. */
  private void apply(Request request, JsonObject answer) throws Exception {
    switch (request.op()) {
      case "new_scaler" -> scaling.newScaler(request);
      case "enter" -> regions.get(thread).enter(request);
      case "exit" -> regions.get(thread).exit();
      case "collect_garbage" -> System.gc();
      case "prepare", "switch_thread" -> {}
      default -> {
        try (PointerScope scope = new PointerScope()) {
          JsonObject output = applyInScope(request);
          if (output != null) {
            answer.add("output", output);
          }
        }
      }
    }
  }

  private JsonObject applyInScope(Request request) {
    switch (request.op()) {
      case "add_parameters" -> tensors.addParameters(request);
      case "replace_parameter" -> tensors.replaceParameter(request.text("parameter"));
      case "replace_optimizer" -> tensors.replaceOptimizer(request.text("optimizer"));
      case "set_gradient" -> tensors.setGradient(request);
      case "clear_gradient" -> tensors.clearGradient(request.text("parameter"));
      case "zero_grad" -> tensors.zeroGrad();
      case "bump" -> tensors.parameter(Tensors.FIRST_PARAMETER).detach().add_(new Scalar(1));
      case "clear_cache" -> torch.clear_cache();
      case "set_flags" ->
          Regions.setFlags(
              request.device(),
              request.dtype(),
              request.flag("enabled"),
              request.flag("cache_enabled"));
      case "probe" -> {
        return Json.output(
            Regions.probe(request.text("operator"), tensors.parameter(Tensors.FIRST_PARAMETER)));
      }
      default -> {
        return scaling.apply(request);
      }
    }
    return null;
  }

  private static String summary(Throwable trouble) {
    String first = trouble.toString().lines().findFirst().orElse("");
    return first.substring(0, Math.min(first.length(), LONGEST_MESSAGE));
  }
}
