import ampparity.training.DataParallel;
import ampparity.training.Gradients;
import ampparity.training.Libtorch;
import ampparity.training.Safetensors;
import ampparity.training.Sgd;
import java.io.IOException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.FutureTask;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.BatchNorm2dImpl;
import org.bytedeco.pytorch.BatchNormOptions;
import org.bytedeco.pytorch.EmbeddingImpl;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.MemoryFormat;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Ranks.java LIBTORCH JOB ...: what ranks.py does, with a thread for each job. */
public final class Ranks {
  private static final int STEPS = 4;

  private static final class Net extends Module {
    final Tensor kernel =
        parameter("kernel", torch.randn(16, 8, 3, 3).contiguous(MemoryFormat.ChannelsLast));
    final Tensor precise = parameter("precise", torch.randn(50).to(ScalarType.Double));
    final Tensor frozen = parameter("frozen", torch.randn(16)).requires_grad_(false);
    final Tensor unused = parameter("unused", torch.randn(16));
    final Tensor lone = parameter("lone", torch.randn(16));
    final Tensor huge = parameter("huge", torch.zeros(1));
    final Tensor wide = parameter("wide", torch.randn(300_000));
    final Tensor tail;
    final Tensor last;
    final Tensor memory;
    final EmbeddingImpl table;
    final BatchNorm2dImpl norm;

    Net(long width) {
      tail = parameter("tail", torch.randn(width));
      last = parameter("last", torch.randn(70));
      memory = torch.randn(16);
      register_buffer("memory", memory);
      table = register_module("table", new EmbeddingImpl(9, 4));
      norm = register_module("norm", new BatchNorm2dImpl(new BatchNormOptions(16)));
    }

    Tensor loss(Tensor images, Tensor rows, boolean usesLone) {
      Tensor features = norm.forward(torch.conv2d(images, kernel)).tanh().sum(0, 2, 3);
      Tensor signal = features.mul(frozen).add(memory.clone());
      signal = (usesLone ? signal.mul(lone) : signal).sin().mean();
      try (NoGradGuard noGrad = new NoGradGuard()) {
        memory.add_(features);
      }
      Tensor loss = torch.embedding(table.weight(), rows, -1, false, true).mul(signal).sin().sum();
      for (Tensor each : List.of(wide, tail, precise, last)) {
        loss = loss.add(each.mul(signal).sin().mean());
      }
      return loss.add(huge.mul(new Scalar(3e38)).sum());
    }

    private Tensor parameter(String name, Tensor tensor) {
      register_parameter(name, tensor);
      return tensor;
    }
  }

  public static void main(String[] arguments) throws Exception {
    Libtorch.use(Path.of(arguments[0]));
    clip();
    List<FutureTask<?>> jobs = new ArrayList<>();
    for (String job : List.of(arguments).subList(1, arguments.length)) {
      jobs.add(new FutureTask<>(() -> train(job)));
      Thread thread = new Thread(jobs.get(jobs.size() - 1));
      thread.setDaemon(true);
      thread.start();
    }
    for (FutureTask<?> job : jobs) {
      job.get();
    }
  }

  private static Void train(String job) throws IOException {
    String[] parts = job.split("-"); // group, mode, width, size, rank
    Map<String, String> environment = new HashMap<>(System.getenv());
    environment.put("AMP_PARITY_STORE", job.substring(0, job.lastIndexOf('-')));
    environment.putAll(Map.of("WORLD_SIZE", parts[3], "RANK", parts[4]));
    String mode = parts[1];
    torch.set_num_threads(1);
    try (PointerScope scope = new PointerScope();
        DataParallel ranks = DataParallel.join(environment, Duration.ofSeconds(120))) {
      Net net;
      Tensor images;
      Tensor rows;
      synchronized (Ranks.class) { // the threads share one generator
        torch.manual_seed(mode.equals("unsynchronized") ? 0 : ranks.rank());
        net = new Net(Long.parseLong(parts[2]));
        torch.manual_seed(100 + ranks.rank());
        images = torch.randn(STEPS, 2, 8, 4, 4);
        rows = torch.randn(STEPS, 9).argsort(1, false).narrow(1, 0, 5);
      }
      net.unused.requires_grad_(!mode.equals("default"));
      TensorVector reversed = new TensorVector();
      for (Tensor parameter : net.parameters().get()) {
        reversed.insert(reversed.begin(), parameter);
      }
      try (Sgd optimizer = new Sgd(reversed, 0.5)) {
        for (int step = 0; step < STEPS; step++) {
          if (!mode.equals("unsynchronized")) {
            ranks.synchronize(net);
          }
          optimizer.zeroGrad();
          boolean usesLone = mode.equals("default") || step == ranks.rank() + STEPS - ranks.size();
          net.loss(images.select(0, step), rows.select(0, step), usesLone).backward();
          ranks.averageGradients(optimizer.parameters());
          optimizer.step();
        }
      }
      Safetensors.write(Path.of(job), stateOf(net));
    }
    return null;
  }

  private static Map<String, Tensor> stateOf(Module model) {
    Map<String, Tensor> state = new TreeMap<>();
    for (StringTensorDict named : List.of(model.named_parameters(), model.named_buffers())) {
      for (long i = 0; i < named.size(); i++) {
        String name = named.get(i).key().getString();
        Tensor tensor = named.get(i).value();
        state.put(name, tensor);
        if (tensor.grad().defined()) {
          state.put(name + ".grad", tensor.grad().to_dense());
        }
      }
    }
    return state;
  }

  private static void clip() throws IOException {
    ScalarType[] dtypes = {
      ScalarType.Float, ScalarType.BFloat16, ScalarType.Half, ScalarType.Double, ScalarType.ComplexFloat
    };
    try (PointerScope scope = new PointerScope()) {
      Map<String, Tensor> results = new TreeMap<>();
      torch.manual_seed(0);
      for (int trial = 0; trial < 100; trial++) {
        TensorVector parameters = new TensorVector();
        for (int i = 0; i < 12; i++) {
          int choice = torch.rand(1).mul(new Scalar(1 + trial % 5)).floor().item_int();
          Tensor gradient = torch.randn(5).to(dtypes[choice]);
          Tensor parameter = torch.zeros_like(gradient);
          parameter.mutable_grad().put(gradient);
          parameters.push_back(parameter);
          results.put(trial + "." + i, gradient.is_complex() ? torch.view_as_real(gradient) : gradient);
        }
        double norm = Gradients.clipNorm(parameters, 0.7);
        results.put(trial + ".norm", Tensor.create(new double[] {norm}, 1));
      }
      Safetensors.write(Path.of("clipped-in-java"), results);
    }
  }
}
